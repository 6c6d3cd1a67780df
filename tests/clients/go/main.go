// Runs one tutorial pattern and prints what it received: tutorials URL PATTERN NAME
package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"reflect"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

var (
	url, pattern, name = os.Args[1], os.Args[2], os.Args[3]
	connection         = must(amqp.Dial(url))
	channel            = must(connection.Channel())
)

var patterns = map[string]func(){
	"hello-world":       helloWorld,
	"work-queue":        workQueue,
	"publish-subscribe": publishSubscribe,
	"routing": func() {
		route("direct", "info debug error warning", "error", "info warning error")
	},
	"topics": func() {
		route("topic", "quick.orange.rabbit lazy.orange.elephant quick.brown.fox lazy.pink.rabbit lazy",
			"*.orange.*", "*.*.rabbit lazy.#")
	},
	"confirms":      confirms,
	"dead-letters":  deadLetters,
	"rpc":           rpc,
	"large-message": largeMessage,
	"deleted-queue": deletedQueue,
}

func main() {
	check(channel.Confirm(false))
	patterns[pattern]()
	closed := connection.NotifyClose(make(chan *amqp.Error, 1))
	check(connection.Close())
	// A broker that hangs up right behind its close-ok makes a clean close look like a failure.
	if failure := <-closed; failure != nil {
		panic(failure)
	}
}

func helloWorld() {
	must(channel.QueueDeclare(name, false, false, false, false, nil))
	publish("", name, text("Hello World!"))
	fmt.Printf("%s\n", next(consume(channel, name, true)).Body)
	must(channel.QueueDelete(name, false, false, false))
}

func workQueue() {
	report := func(worker string, task amqp.Delivery) amqp.Delivery {
		fmt.Printf("%s: %s redelivered=%t\n", worker, task.Body, task.Redelivered)
		return task
	}
	must(channel.QueueDeclare(name, true, false, false, false, nil))
	for task := 1; task <= 4; task++ {
		body := fmt.Appendf(nil, "task-%d", task)
		publish("", name, amqp.Publishing{DeliveryMode: amqp.Persistent, Body: body})
	}
	other := must(amqp.Dial(url))
	stuck, steady := must(other.Channel()), must(connection.Channel())
	check(stuck.Qos(1, 0, false))
	check(steady.Qos(1, 0, false))
	report("stuck", next(consume(stuck, name, false)))
	tasks := consume(steady, name, false)
	for range 3 {
		check(report("steady", next(tasks)).Ack(false))
	}
	check(other.Close())
	check(report("steady", next(tasks)).Ack(false))
	// Closing would put back whatever was not acknowledged.
	check(steady.Close())
	fmt.Println("left:", must(channel.QueueDelete(name, false, false, false)))
}

func publishSubscribe() {
	declareExchange("fanout")
	screen := consume(channel, boundQueue("ignored"), true)
	disk := consume(channel, boundQueue(""), true)
	publish(name, "", text("first"))
	publish(name, "", text("second"))
	fmt.Printf("screen: %s %s\n", next(screen).Body, next(screen).Body)
	fmt.Printf("disk: %s %s\n", next(disk).Body, next(disk).Body)
}

func route(kind, keys string, subscriptions ...string) {
	declareExchange(kind)
	queues := map[string]string{}
	for _, subscription := range subscriptions {
		queues[subscription] = boundQueue(strings.Fields(subscription)...)
	}
	for _, key := range strings.Fields(keys) {
		publish(name, key, text(key)).Wait()
	}
	for _, subscription := range subscriptions {
		fmt.Print(subscription, ":")
		for {
			message, found, err := channel.Get(queues[subscription], true)
			check(err)
			if !found {
				break
			}
			fmt.Print(" ", message.RoutingKey)
		}
		fmt.Println()
	}
}

func confirms() {
	queue := privateQueue(nil)
	depth := func() int {
		return must(channel.QueueDeclarePassive(queue, false, false, true, false, nil)).Messages
	}
	for range 10 {
		publish("", queue, text("single")).Wait()
	}
	fmt.Println("one by one:", depth())

	var batch []*amqp.DeferredConfirmation
	for range 100 {
		batch = append(batch, publish("", queue, text("batch")))
	}
	for _, confirmation := range batch {
		confirmation.Wait()
	}
	fmt.Println("batched:", depth())

	streaming := must(connection.Channel())
	check(streaming.Confirm(false))
	confirmations := streaming.NotifyPublish(make(chan amqp.Confirmation, 1000))
	for range 1000 {
		check(streaming.Publish("", queue, false, false, text("stream")))
	}
	for range 1000 {
		next(confirmations)
	}
	fmt.Println("asynchronous:", depth())

	returns := channel.NotifyReturn(make(chan amqp.Return, 1))
	check(channel.Publish("", name, true, false, text("lost")))
	back := next(returns)
	fmt.Printf("returned: %d %s %s\n", back.ReplyCode, back.ReplyText, back.Body)

	full := privateQueue(amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	publish("", full, text("fits")).Wait()
	fmt.Printf("full queue: acked=%t\n", publish("", full, text("refused")).Wait())
}

func deadLetters() {
	declareExchange("direct")
	letters := consume(channel, boundQueue("dead"), true)
	causes := map[string]amqp.Table{
		"rejected": {}, "expired": {"x-message-ttl": 20}, "maxlen": {"x-max-length": 0},
	}
	for _, cause := range []string{"rejected", "expired", "maxlen"} {
		arguments := causes[cause]
		arguments["x-dead-letter-exchange"] = name
		arguments["x-dead-letter-routing-key"] = "dead"
		queue := privateQueue(arguments)
		check(channel.QueueBind(queue, "work", name, false, nil))
		publish(name, "work", text(cause))
		if cause == "rejected" {
			check(next(consume(channel, queue, false)).Reject(false))
		}
		letter := next(letters)
		// Applications assert these types, so they matter as much as the values.
		death := letter.Headers["x-death"].([]any)[0].(amqp.Table)
		fmt.Printf("%s: key=%s reason=%s count=%d routing-keys=%s\n", letter.Body, letter.RoutingKey,
			death["reason"].(string), death["count"].(int64), death["routing-keys"].([]any)[0].(string))
		must(channel.QueueDelete(queue, false, false, false))
	}
}

func rpc() {
	requests := privateQueue(nil)
	server := must(connection.Channel())
	check(server.Qos(1, 0, false))
	incoming := consume(server, requests, false)
	const replyTo = "amq.rabbitmq.reply-to"
	replies := consume(channel, replyTo, true)
	for _, n := range []string{"10", "20", "30"} {
		publish("", requests, amqp.Publishing{ReplyTo: replyTo, CorrelationId: "call-" + n, Body: []byte(n)})

		request := next(incoming)
		asked := must(strconv.Atoi(string(request.Body)))
		answer := text(strconv.Itoa(asked * asked))
		answer.CorrelationId = request.CorrelationId
		check(server.Publish("", request.ReplyTo, false, false, answer))
		check(request.Ack(false))

		reply := next(replies)
		fmt.Printf("%s: %s\n", reply.CorrelationId, reply.Body)
	}
}

func largeMessage() {
	body := make([]byte, 1_000_000)
	must(rand.Read(body))
	headers := amqp.Table{
		"text":    "żółw",
		"numbers": []any{int8(-1), uint8(200), int16(-300), int32(70_000), int64(1 << 40), float32(1.5), 2.25},
		"nested":  amqp.Table{"price": amqp.Decimal{Scale: 2, Value: 1234}, "paid": true},
		"when":    time.Unix(1_700_000_000, 0),
		"bytes":   []byte{0, 255},
		"nothing": nil,
	}
	queue := privateQueue(nil)
	publish("", queue, amqp.Publishing{Headers: headers, Body: body})
	message := next(consume(channel, queue, true))
	fmt.Println("body intact:", bytes.Equal(body, message.Body))
	fmt.Println("headers intact:", reflect.DeepEqual(headers, message.Headers))
}

func deletedQueue() {
	must(channel.QueueDeclare(name, false, false, false, false, nil))
	cancelled := channel.NotifyCancel(make(chan string, 1))
	must(channel.Consume(name, "watcher", true, false, false, false, nil))
	must(must(connection.Channel()).QueueDelete(name, false, false, false))
	fmt.Println("cancelled:", next(cancelled))
	_, refusal := channel.QueueDeclarePassive(name, false, false, false, false, nil)
	fmt.Println("passive declare:", refusal.(*amqp.Error).Code)
}

// The exchange is auto-delete, so it ends with the private queues bound to it.
func declareExchange(kind string) {
	check(channel.ExchangeDeclare(name, kind, false, true, false, false, nil))
}

func privateQueue(arguments amqp.Table) string {
	return must(channel.QueueDeclare("", false, false, true, false, arguments)).Name
}

func boundQueue(keys ...string) string {
	queue := privateQueue(nil)
	for _, key := range keys {
		check(channel.QueueBind(queue, key, name, false, nil))
	}
	return queue
}

func text(body string) amqp.Publishing {
	return amqp.Publishing{ContentType: "text/plain", Body: []byte(body)}
}

func publish(exchange, key string, message amqp.Publishing) *amqp.DeferredConfirmation {
	return must(channel.PublishWithDeferredConfirm(exchange, key, false, false, message))
}

func consume(through *amqp.Channel, queue string, autoAck bool) <-chan amqp.Delivery {
	return must(through.Consume(queue, "", autoAck, false, false, false, nil))
}

func next[T any](events <-chan T) T {
	select {
	case event, open := <-events:
		if !open {
			panic("the channel closed")
		}
		return event
	case <-time.After(15 * time.Second):
		panic("nothing came")
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
