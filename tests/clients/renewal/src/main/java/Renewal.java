import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.impl.DefaultCredentialsRefreshService;
import com.rabbitmq.client.impl.DefaultCredentialsRefreshService.DefaultCredentialsRefreshServiceBuilder;
import com.rabbitmq.client.impl.OAuth2ClientCredentialsGrantCredentialsProvider.OAuth2ClientCredentialsGrantCredentialsProviderBuilder;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** Publishes and consumes on one connection for some seconds, while the client renews its token. */
public class Renewal {
  public static void main(String[] arguments) throws Exception {
    DefaultCredentialsRefreshService renewing =
        new DefaultCredentialsRefreshServiceBuilder()
            .refreshDelayStrategy(DefaultCredentialsRefreshService.ratioRefreshDelayStrategy(0.2))
            .build();
    ConnectionFactory factory = new ConnectionFactory();
    factory.setHost("127.0.0.1");
    factory.setPort(Integer.parseInt(arguments[0]));
    factory.setAutomaticRecoveryEnabled(false);
    factory.setCredentialsRefreshService(renewing);
    factory.setCredentialsProvider(
        new OAuth2ClientCredentialsGrantCredentialsProviderBuilder()
            .tokenEndpointUri(arguments[1])
            .clientId("app")
            .clientSecret("secret")
            .grantType("client_credentials")
            .tls()
            .dev()
            .builder()
            .build());
    try (Connection connection = factory.newConnection()) {
      Channel channel = connection.createChannel();
      channel.confirmSelect();
      channel.queueDeclare("app.java", false, true, false, null);
      BlockingQueue<String> arrived = new LinkedBlockingQueue<>();
      channel.basicConsume(
          "app.java", true, (tag, it) -> arrived.add(new String(it.getBody())), tag -> {});
      long end = System.nanoTime() + TimeUnit.SECONDS.toNanos(Long.parseLong(arguments[2]));
      int sent = 0;
      while (System.nanoTime() < end) {
        channel.basicPublish("", "app.java", null, String.valueOf(sent).getBytes());
        channel.waitForConfirmsOrDie(30_000);
        if (!String.valueOf(sent++).equals(arrived.poll(30, TimeUnit.SECONDS))) {
          throw new IllegalStateException("message " + sent + " is lost or out of order");
        }
        Thread.sleep(2);
      }
      System.out.println(sent);
    } finally {
      renewing.close();
    }
  }
}
