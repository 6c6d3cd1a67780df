import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.RegisterExtension;

/** These run at the same time on one broker, with the same queue names. */
class OrderServiceTest {
  @RegisterExtension final FreshVhost vhost = new FreshVhost();

  @Test
  void anOrderFailsAfterThreeRetries() throws Exception {
    try (var service = new OrderService(vhost.url, order -> false)) {
      service.place("order 17");
      vhost.runFor(Duration.ofSeconds(400));
      assertEquals(List.of("order 17"), vhost.messages("failed"));
    }
  }

  @Test
  void theLastRetryWaitsFiveMinutes() throws Exception {
    var attempts = new AtomicInteger();
    try (var service = new OrderService(vhost.url, order -> attempts.incrementAndGet() == 4)) {
      service.place("order 18");
      vhost.runFor(Duration.ofSeconds(200));
      assertEquals(3, attempts.get());
      vhost.runFor(Duration.ofSeconds(200));
      assertEquals(List.of("order 18"), vhost.messages("paid"));
    }
  }

  @Test
  void aRefusedOrderIsReported() throws Exception {
    try (var service = new OrderService(vhost.url, order -> true)) {
      vhost.control("nack-next", Map.of());
      assertFalse(service.place("order 19"));
      assertTrue(service.place("order 19"));
    }
  }

  @Test
  void aChargeThatHangsIsNamed() throws Exception {
    var bank = new CompletableFuture<Boolean>();
    try (var service = new OrderService(vhost.url, order -> bank.join())) {
      service.place("order 20");
      var run = Map.of("seconds", 400, "timeout", 0.1);
      var late = assertThrows(AssertionError.class, () -> vhost.control("clock/run-for", run));
      assertTrue(late.getMessage().contains("'charger' holds 1 message of queue 'orders'"));
      bank.complete(true);
      vhost.runFor(Duration.ZERO);
      assertEquals(List.of("order 20"), vhost.messages("paid"));
    }
  }
}
