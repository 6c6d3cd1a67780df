package shop;

import static org.springframework.amqp.core.BindingBuilder.bind;

import java.util.Map;
import org.springframework.amqp.core.AnonymousQueue;
import org.springframework.amqp.core.CustomExchange;
import org.springframework.amqp.core.Declarables;
import org.springframework.amqp.core.FanoutExchange;
import org.springframework.amqp.core.HeadersExchange;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.core.TopicExchange;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.annotation.Profile;

/** Exchanges, queues and bindings, which Spring declares on every new connection. */
@Configuration
class Topology {
  @Value("${shop.name}")
  private String name;

  @Bean
  Declarables events() {
    var exchange = new TopicExchange(name + ".events", false, true);
    var european = queue("european");
    return new Declarables(exchange, european, bind(european).to(exchange).with("order.eu.#"));
  }

  /** Exclusive, so it is lost with the connection and recovery must declare it again. */
  @Bean
  Queue screen() {
    return new AnonymousQueue();
  }

  @Bean
  Declarables news(Queue screen) {
    var exchange = new FanoutExchange(name + ".news", false, true);
    var archive = queue("archive");
    return new Declarables(exchange, archive, bind(archive).to(exchange), bind(screen).to(exchange));
  }

  @Bean
  Declarables documents() {
    var exchange = new HeadersExchange(name + ".documents", false, true);
    var all = queue("all");
    var any = queue("any");
    Map<String, Object> wanted = Map.of("format", "pdf", "kind", "invoice");
    return new Declarables(
        exchange,
        all,
        any,
        bind(all).to(exchange).whereAll(wanted).match(),
        bind(any).to(exchange).whereAny(wanted).match());
  }

  @Bean
  Declarables work() {
    var orders = durable("orders").deadLetterExchange("").deadLetterRoutingKey(name + ".failed");
    var charges =
        durable("charges")
            .withArgument("x-retry-delays", "50,200")
            .deadLetterExchange("")
            .deadLetterRoutingKey(name + ".unpaid");
    return new Declarables(
        orders.build(),
        charges.build(),
        queue("failed"),
        queue("unpaid"),
        queue("quotes"),
        queue("backlog"));
  }

  @Bean
  @Profile("delayed")
  Declarables reminders() {
    Map<String, Object> arguments = Map.of("x-delayed-type", "direct");
    var exchange = new CustomExchange(name + ".later", "x-delayed-message", true, false, arguments);
    var reminders = queue("reminders");
    return new Declarables(exchange, reminders, bind(reminders).to(exchange).with("due").noargs());
  }

  private Queue queue(String suffix) {
    return durable(suffix).build();
  }

  /** The queues expire, so that a shared broker is left clean. */
  private QueueBuilder durable(String suffix) {
    return QueueBuilder.durable(name + "." + suffix).expires(600_000);
  }
}
