package shop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Arrays;
import java.util.Scanner;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;

/**
 * Takes commands on standard input, and reports what its callbacks and listeners see.
 *
 * <pre>
 * send,EXCHANGE,KEY,BODY[,HEADER=VALUE...]
 * ask,QUEUE,BODY
 * fetch,QUEUE
 * </pre>
 */
@SpringBootApplication
public class Shop {
  public static void main(String[] args) {
    try (var context = SpringApplication.run(Shop.class, args)) {
      var template = context.getBean(RabbitTemplate.class);
      template.setConfirmCallback(
          (sent, ack, cause) -> {
            // Replies and requests carry no correlation data.
            if (sent != null) {
              report(ack ? "acked" : "nacked", sent.getId());
            }
          });
      template.setReturnsCallback(
          back -> {
            var body = new String(back.getMessage().getBody(), UTF_8);
            report("returned", body + " " + back.getReplyCode() + " " + back.getReplyText());
          });
      report("state", "ready");
      var commands = new Scanner(System.in, UTF_8);
      while (commands.hasNextLine()) {
        obey(template, commands.nextLine().split(","));
      }
    }
  }

  private static void obey(RabbitTemplate template, String[] words) {
    switch (words[0]) {
      case "send" ->
          template.convertAndSend(
              words[1],
              words[2],
              words[3],
              message -> withHeaders(message, Arrays.copyOfRange(words, 4, words.length)),
              new CorrelationData(words[3]));
      case "ask" -> report("answer", template.convertSendAndReceive("", words[1], words[2]));
      case "fetch" -> report("fetched", template.receiveAndConvert(words[1]));
      default -> throw new IllegalArgumentException("unknown command " + words[0]);
    }
  }

  private static Message withHeaders(Message message, String[] headers) {
    for (var header : headers) {
      var parts = header.split("=");
      if (parts[0].equals("x-delay")) {
        message.getMessageProperties().setDelayLong(Long.valueOf(parts[1]));
      } else {
        message.getMessageProperties().setHeader(parts[0], parts[1]);
      }
    }
    return message;
  }

  /** The marker sets these lines apart from Spring's log. */
  static void report(String topic, Object text) {
    System.out.println("@" + topic + " " + text);
  }
}
