import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.springframework.messaging.Message;
import org.springframework.messaging.simp.SimpMessageType;
import org.springframework.messaging.simp.SimpMessagingTemplate;
import org.springframework.messaging.simp.broker.BrokerAvailabilityEvent;
import org.springframework.messaging.simp.stomp.StompBrokerRelayMessageHandler;
import org.springframework.messaging.simp.stomp.StompCommand;
import org.springframework.messaging.simp.stomp.StompHeaderAccessor;
import org.springframework.messaging.support.ExecutorSubscribableChannel;
import org.springframework.messaging.support.MessageBuilder;

/** Spring's STOMP broker relay, between the application and one browser's session. */
public class Relay {
  static final ExecutorSubscribableChannel FROM_BROWSER = new ExecutorSubscribableChannel();
  static final BlockingQueue<Message<?>> TO_BROWSER = new LinkedBlockingQueue<>();

  static void send(StompCommand command, String body, String... headers) {
    StompHeaderAccessor frame = StompHeaderAccessor.create(command);
    frame.setSessionId("browser");
    for (int at = 0; at < headers.length; at += 2) {
      frame.setNativeHeader(headers[at], headers[at + 1]);
    }
    if (frame.getFirstNativeHeader("destination") != null) {
      frame.setDestination(frame.getFirstNativeHeader("destination"));
    }
    frame.setLeaveMutable(true);
    byte[] bytes = body.getBytes(StandardCharsets.UTF_8);
    FROM_BROWSER.send(MessageBuilder.createMessage(bytes, frame.getMessageHeaders()));
  }

  static StompHeaderAccessor show(String header) throws InterruptedException {
    Message<?> message = TO_BROWSER.poll(30, TimeUnit.SECONDS);
    StompHeaderAccessor frame = StompHeaderAccessor.wrap(message);
    if (frame.getMessageType() == SimpMessageType.HEARTBEAT) {
      return show(header);
    }
    String body = new String((byte[]) message.getPayload(), StandardCharsets.UTF_8);
    System.out.println("@" + frame.getCommand() + " " + frame.getFirstNativeHeader(header) + " " + body);
    return frame;
  }

  public static void main(String[] arguments) throws Exception {
    ExecutorSubscribableChannel fromApplication = new ExecutorSubscribableChannel();
    StompBrokerRelayMessageHandler relay =
        new StompBrokerRelayMessageHandler(
            FROM_BROWSER,
            (message, timeout) -> TO_BROWSER.add(message),
            fromApplication,
            List.of("/topic", "/queue"));
    CountDownLatch available = new CountDownLatch(1);
    relay.setApplicationEventPublisher(
        event -> {
          if (event instanceof BrokerAvailabilityEvent news && news.isBrokerAvailable()) {
            available.countDown();
          }
        });
    relay.setRelayHost("127.0.0.1");
    relay.setRelayPort(Integer.parseInt(arguments[0]));
    relay.start();
    available.await();

    String topic = "/topic/" + arguments[1];
    String queue = "/queue/" + arguments[1];
    send(StompCommand.CONNECT, "", "accept-version", "1.1,1.2", "heart-beat", "10000,10000");
    show("version");
    send(StompCommand.SUBSCRIBE, "", "id", "0", "destination", topic + ".*", "receipt", "news");
    show("receipt-id");
    new SimpMessagingTemplate(fromApplication)
        .convertAndSend(topic + ".eu", "sale".getBytes(StandardCharsets.UTF_8));
    show("subscription");
    send(StompCommand.SUBSCRIBE, "", "id", "1", "destination", queue, "ack", "client");
    send(StompCommand.SEND, "order", "destination", queue, "persistent", "true");
    send(StompCommand.NACK, "", "id", show("redelivered").getAck());
    send(StompCommand.ACK, "", "id", show("redelivered").getAck());
    send(StompCommand.DISCONNECT, "", "receipt", "bye");
    show("receipt-id");
    relay.stop();
    System.exit(0);
  }
}
