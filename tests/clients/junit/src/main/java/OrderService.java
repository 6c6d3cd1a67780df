import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.function.Predicate;

/** Charges orders, and tries again after 5, 30 and 300 seconds. It knows nothing of Leveret. */
public class OrderService implements AutoCloseable {
  private static final List<String> AFTER_FAILURE =
      List.of("retry.5", "retry.30", "retry.300", "failed");

  private final Connection connection;
  private final Channel worker;
  private final Channel publisher;
  private final Predicate<String> charge;

  public OrderService(String url, Predicate<String> charge) throws Exception {
    this.charge = charge;
    var factory = new ConnectionFactory();
    factory.setUri(url);
    connection = factory.newConnection("order-service");
    publisher = connection.createChannel();
    publisher.confirmSelect();
    worker = connection.createChannel();
    worker.basicConsume("orders", false, "charger", (tag, order) -> handle(order), tag -> {});
  }

  /** Returns whether the broker has taken it. */
  public boolean place(String order) throws IOException, InterruptedException {
    publisher.basicPublish("", "orders", null, order.getBytes(StandardCharsets.UTF_8));
    return publisher.waitForConfirms();
  }

  private void handle(Delivery order) throws IOException {
    var headers = order.getProperties().getHeaders();
    int failures = headers == null ? 0 : (int) headers.get("failures");
    boolean paid = charge.test(new String(order.getBody(), StandardCharsets.UTF_8));
    var properties = new AMQP.BasicProperties.Builder().headers(Map.of("failures", failures + 1));
    var next = paid ? "paid" : AFTER_FAILURE.get(failures);
    worker.basicPublish("", next, paid ? null : properties.build(), order.getBody());
    worker.basicAck(order.getEnvelope().getDeliveryTag(), false);
  }

  @Override
  public void close() throws IOException {
    connection.close();
  }
}
