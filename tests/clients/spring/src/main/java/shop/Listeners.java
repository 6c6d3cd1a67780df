package shop;

import static java.nio.charset.StandardCharsets.UTF_8;
import static shop.Shop.report;

import com.rabbitmq.client.Channel;
import java.io.IOException;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.context.annotation.Profile;
import org.springframework.stereotype.Component;

@Component
class Listeners {
  @RabbitListener(queues = {"${shop.name}.european", "${shop.name}.archive"})
  void routed(Message message) {
    reportArrival(message);
  }

  @RabbitListener(queues = {"${shop.name}.all", "${shop.name}.any"})
  void matched(Message message) {
    reportArrival(message);
  }

  @RabbitListener(queues = "#{screen.name}")
  void screen(String body) {
    report("screen", body);
  }

  /** Requeues a "flaky" order once, gives up on a "broken" one, and accepts the others. */
  @RabbitListener(queues = "${shop.name}.orders", ackMode = "MANUAL")
  void order(String body, Message message, Channel channel) throws IOException {
    var properties = message.getMessageProperties();
    boolean redelivered = properties.getRedelivered();
    report("orders", body + " redelivered=" + redelivered);
    if (body.equals("broken")) {
      channel.basicNack(properties.getDeliveryTag(), false, false);
    } else if (body.equals("flaky") && !redelivered) {
      channel.basicNack(properties.getDeliveryTag(), false, true);
    } else {
      channel.basicAck(properties.getDeliveryTag(), false);
    }
  }

  @RabbitListener(queues = "${shop.name}.failed")
  void failed(String body, Message message) {
    var death = message.getMessageProperties().getXDeathHeader().get(0);
    report("failed", body + " " + death.get("reason") + " " + (Long) death.get("count"));
  }

  /** Always fails. By default, Spring then requeues the message. */
  @RabbitListener(queues = "${shop.name}.charges")
  void charge(Message message) {
    Object earlier = message.getMessageProperties().getHeader("x-acquired-count");
    report("charges", earlier + " " + System.currentTimeMillis());
    throw new IllegalStateException("the bank is down");
  }

  @RabbitListener(queues = "${shop.name}.unpaid")
  void unpaid(String body, Message message) {
    var death = message.getMessageProperties().getXDeathHeader().get(0);
    report("unpaid", body + " " + death.get("reason"));
  }

  @RabbitListener(queues = "${shop.name}.quotes")
  String quote(String item) {
    return item + " costs " + item.length();
  }

  private static void reportArrival(Message message) {
    var queue = message.getMessageProperties().getConsumerQueue();
    report(queue.substring(queue.lastIndexOf('.') + 1), new String(message.getBody(), UTF_8));
  }

  @Component
  @Profile("delayed")
  static class Reminders {
    @RabbitListener(queues = "${shop.name}.reminders")
    void remind(String body, Message message) {
      report("reminders", body + " delay=" + message.getMessageProperties().getReceivedDelayLong());
    }
  }
}
