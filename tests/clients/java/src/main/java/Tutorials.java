import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConfirmCallback;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.GetResponse;
import com.rabbitmq.client.MessageProperties;
import com.rabbitmq.client.Return;
import com.rabbitmq.client.ShutdownSignalException;
import com.rabbitmq.client.impl.LongStringHelper;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Random;
import java.util.TreeSet;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;

/** Runs one tutorial pattern and prints what it received: {@code Tutorials URL PATTERN NAME}. */
public class Tutorials {
  private static final long PATIENCE_MS = 15_000;

  private final ConnectionFactory factory;
  private final Connection connection;
  private final Channel channel;
  private final String name;

  private Tutorials(ConnectionFactory factory, Connection connection, String name)
      throws IOException {
    this.factory = factory;
    this.connection = connection;
    this.channel = connection.createChannel();
    this.name = name;
  }

  public static void main(String[] args) {
    try {
      var factory = new ConnectionFactory();
      factory.setUri(args[0]);
      try (var connection = factory.newConnection()) {
        new Tutorials(factory, connection, args[2]).run(args[1]);
      }
    } catch (Exception failure) {
      failure.printStackTrace();
      // A connection left open would keep the JVM alive.
      System.exit(1);
    }
  }

  private void run(String pattern) throws Exception {
    switch (pattern) {
      case "hello-world" -> helloWorld();
      case "work-queue" -> workQueue();
      case "publish-subscribe" -> publishSubscribe();
      case "routing" -> route("direct", "info debug error warning", "error", "info warning error");
      case "topics" ->
          route(
              "topic",
              "quick.orange.rabbit lazy.orange.elephant quick.brown.fox lazy.pink.rabbit lazy",
              "*.orange.*",
              "*.*.rabbit lazy.#");
      case "confirms" -> confirms();
      case "dead-letters" -> deadLetters();
      case "rpc" -> rpc();
      case "large-message" -> largeMessage();
      case "deleted-queue" -> deletedQueue();
      default -> throw new IllegalArgumentException("unknown pattern " + pattern);
    }
  }

  private void helloWorld() throws Exception {
    channel.queueDeclare(name, false, false, false, null);
    publish("", name, "Hello World!");
    System.out.println(text(next(consume(channel, name, true))));
    channel.queueDelete(name);
  }

  private void workQueue() throws Exception {
    channel.queueDeclare(name, true, false, false, null);
    for (int task = 1; task <= 4; task++) {
      channel.basicPublish(
          "", name, MessageProperties.PERSISTENT_TEXT_PLAIN, ("task-" + task).getBytes(UTF_8));
    }
    BlockingQueue<Delivery> steady;
    try (var other = factory.newConnection()) {
      var stuck = other.createChannel();
      stuck.basicQos(1);
      report("stuck", next(consume(stuck, name, false)));
      channel.basicQos(1);
      steady = consume(channel, name, false);
      for (int task = 2; task <= 4; task++) {
        finish(next(steady));
      }
    }
    finish(next(steady));
    // Closing would put back whatever was not acknowledged.
    channel.close();
    System.out.println("left: " + connection.createChannel().queueDelete(name).getMessageCount());
  }

  private void finish(Delivery task) throws IOException {
    report("steady", task);
    channel.basicAck(task.getEnvelope().getDeliveryTag(), false);
  }

  private static void report(String worker, Delivery task) {
    System.out.println(
        worker + ": " + text(task) + " redelivered=" + task.getEnvelope().isRedeliver());
  }

  private void publishSubscribe() throws Exception {
    channel.exchangeDeclare(name, "fanout");
    var screen = consume(channel, boundQueue("ignored"), true);
    var disk = consume(channel, boundQueue(""), true);
    publish(name, "", "first");
    publish(name, "", "second");
    System.out.println("screen: " + text(next(screen)) + " " + text(next(screen)));
    System.out.println("disk: " + text(next(disk)) + " " + text(next(disk)));
    channel.exchangeDelete(name);
  }

  private void route(String type, String keys, String... subscriptions) throws Exception {
    channel.exchangeDeclare(name, type);
    var queues = new HashMap<String, String>();
    for (var subscription : subscriptions) {
      queues.put(subscription, boundQueue(subscription.split(" ")));
    }
    channel.confirmSelect();
    for (var key : keys.split(" ")) {
      publish(name, key, key);
    }
    channel.waitForConfirmsOrDie(PATIENCE_MS);
    for (var subscription : subscriptions) {
      var received = new ArrayList<String>();
      GetResponse message;
      while ((message = channel.basicGet(queues.get(subscription), true)) != null) {
        received.add(message.getEnvelope().getRoutingKey());
      }
      System.out.println(subscription + ": " + String.join(" ", received));
    }
    channel.exchangeDelete(name);
  }

  private void confirms() throws Exception {
    var queue = privateQueue(null);
    channel.confirmSelect();
    for (int n = 0; n < 10; n++) {
      publish("", queue, "single");
      channel.waitForConfirmsOrDie(PATIENCE_MS);
    }
    System.out.println("one by one: " + channel.messageCount(queue));

    for (int n = 0; n < 100; n++) {
      publish("", queue, "batch");
    }
    channel.waitForConfirmsOrDie(PATIENCE_MS);
    System.out.println("batched: " + channel.messageCount(queue));

    record Ack(long number, boolean multiple) {}
    var acks = new LinkedBlockingQueue<Ack>();
    ConfirmCallback leaveOutstanding = (number, multiple) -> {};
    channel.addConfirmListener(
        (number, multiple) -> acks.add(new Ack(number, multiple)), leaveOutstanding);
    var outstanding = new TreeSet<Long>();
    for (int n = 0; n < 1000; n++) {
      outstanding.add(channel.getNextPublishSeqNo());
      publish("", queue, "stream");
    }
    while (!outstanding.isEmpty()) {
      var ack = next(acks);
      outstanding.subSet(ack.multiple() ? 0 : ack.number(), true, ack.number(), true).clear();
    }
    System.out.println("asynchronous: " + channel.messageCount(queue));

    var returns = new LinkedBlockingQueue<Return>();
    channel.addReturnListener(returns::add);
    channel.basicPublish("", name, true, null, "lost".getBytes(UTF_8));
    channel.waitForConfirmsOrDie(PATIENCE_MS);
    // No waiting: the return precedes the confirm.
    var back = returns.remove();
    System.out.printf(
        "returned: %d %s %s%n",
        back.getReplyCode(), back.getReplyText(), new String(back.getBody(), UTF_8));

    var full = privateQueue(Map.of("x-max-length", 1, "x-overflow", "reject-publish"));
    publish("", full, "fits");
    channel.waitForConfirmsOrDie(PATIENCE_MS);
    publish("", full, "refused");
    System.out.println("full queue: acked=" + channel.waitForConfirms(PATIENCE_MS));
  }

  private void deadLetters() throws Exception {
    channel.exchangeDeclare(name, "direct");
    var dead = consume(channel, boundQueue("dead"), true);
    Map<String, Map<String, Object>> causes =
        Map.of(
            "rejected", Map.of(),
            "expired", Map.of("x-message-ttl", 20),
            "maxlen", Map.of("x-max-length", 0));
    for (var cause : List.of("rejected", "expired", "maxlen")) {
      var arguments = new HashMap<>(causes.get(cause));
      arguments.put("x-dead-letter-exchange", name);
      arguments.put("x-dead-letter-routing-key", "dead");
      var queue = privateQueue(arguments);
      channel.queueBind(queue, name, "work");
      publish(name, "work", cause);
      if (cause.equals("rejected")) {
        var doomed = next(consume(channel, queue, false));
        channel.basicReject(doomed.getEnvelope().getDeliveryTag(), false);
      }
      var letter = next(dead);
      var death = (Map<?, ?>) ((List<?>) letter.getProperties().getHeaders().get("x-death")).get(0);
      // Applications cast these, so the wire types matter as much as the values.
      var count = (Long) death.get("count");
      Objects.requireNonNull((Date) death.get("time"));
      var keys = ((List<?>) death.get("routing-keys")).stream().map(Object::toString);
      System.out.printf(
          "%s: key=%s reason=%s count=%d routing-keys=%s%n",
          text(letter),
          letter.getEnvelope().getRoutingKey(),
          death.get("reason"),
          count,
          keys.collect(Collectors.joining(",")));
      channel.queueDelete(queue);
    }
    channel.exchangeDelete(name);
  }

  private void rpc() throws Exception {
    var requests = privateQueue(null);
    var server = connection.createChannel();
    server.basicQos(1);
    server.basicConsume(
        requests,
        false,
        (tag, request) -> {
          int n = Integer.parseInt(text(request));
          var asked = request.getProperties();
          var reply = new AMQP.BasicProperties.Builder().correlationId(asked.getCorrelationId());
          server.basicPublish("", asked.getReplyTo(), reply.build(), ("" + n * n).getBytes(UTF_8));
          server.basicAck(request.getEnvelope().getDeliveryTag(), false);
        },
        tag -> {});
    var replyTo = privateQueue(null);
    var replies = consume(channel, replyTo, true);
    for (var n : List.of("10", "20", "30")) {
      var request = new AMQP.BasicProperties.Builder().correlationId("call-" + n).replyTo(replyTo);
      channel.basicPublish("", requests, request.build(), n.getBytes(UTF_8));
      var reply = next(replies);
      System.out.println(reply.getProperties().getCorrelationId() + ": " + text(reply));
    }
  }

  private void largeMessage() throws Exception {
    var body = new byte[1_000_000];
    new Random(1).nextBytes(body);
    var headers = new HashMap<String, Object>();
    headers.put("text", LongStringHelper.asLongString("żółw"));
    headers.put("numbers", List.of((byte) -1, (short) -300, 70_000, 1L << 40, 1.5f, 2.25));
    headers.put("nested", Map.of("price", new BigDecimal("12.34"), "paid", true));
    headers.put("when", new Date(1_700_000_000_000L));
    headers.put("nothing", null);
    var queue = privateQueue(null);
    channel.basicPublish(
        "", queue, new AMQP.BasicProperties.Builder().headers(headers).build(), body);
    var message = next(consume(channel, queue, true));
    System.out.println("body intact: " + Arrays.equals(body, message.getBody()));
    System.out.println("headers intact: " + headers.equals(message.getProperties().getHeaders()));
  }

  private void deletedQueue() throws Exception {
    channel.queueDeclare(name, false, false, false, null);
    var cancelled = new LinkedBlockingQueue<String>();
    channel.basicConsume(name, true, "watcher", (tag, message) -> {}, tag -> cancelled.add(tag));
    connection.createChannel().queueDelete(name);
    System.out.println("cancelled: " + next(cancelled));
    try {
      channel.queueDeclarePassive(name);
    } catch (IOException refusal) {
      var close = (AMQP.Channel.Close) ((ShutdownSignalException) refusal.getCause()).getReason();
      System.out.println("passive declare: " + close.getReplyCode());
    }
  }

  private String privateQueue(Map<String, Object> arguments) throws IOException {
    return channel.queueDeclare("", false, true, false, arguments).getQueue();
  }

  private String boundQueue(String... keys) throws IOException {
    var queue = channel.queueDeclare().getQueue();
    for (var key : keys) {
      channel.queueBind(queue, name, key);
    }
    return queue;
  }

  private void publish(String exchange, String key, String body) throws IOException {
    channel.basicPublish(exchange, key, null, body.getBytes(UTF_8));
  }

  private static BlockingQueue<Delivery> consume(Channel channel, String queue, boolean autoAck)
      throws IOException {
    var deliveries = new LinkedBlockingQueue<Delivery>();
    channel.basicConsume(queue, autoAck, (tag, delivery) -> deliveries.add(delivery), tag -> {});
    return deliveries;
  }

  private static <T> T next(BlockingQueue<T> events) throws InterruptedException {
    return Objects.requireNonNull(events.poll(PATIENCE_MS, TimeUnit.MILLISECONDS), "nothing came");
  }

  private static String text(Delivery delivery) {
    return new String(delivery.getBody(), UTF_8);
  }
}
