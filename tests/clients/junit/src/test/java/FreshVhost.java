import com.google.gson.Gson;
import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.extension.AfterEachCallback;
import org.junit.jupiter.api.extension.BeforeEachCallback;
import org.junit.jupiter.api.extension.ExtensionContext;

/** Gives each test a virtual host of its own on a broker that runs with --testing. */
class FreshVhost implements BeforeEachCallback, AfterEachCallback {
  private static final String API =
      System.getProperty("leveret.http", "http://localhost:15672") + "/api/testing/";
  private static final String LOGIN = Base64.getEncoder().encodeToString("guest:guest".getBytes());
  private static final HttpClient HTTP =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

  private String name;
  String url;

  @Override
  public void beforeEach(ExtensionContext context) throws Exception {
    var vhost = call("POST", "vhosts", Map.of()).getAsJsonObject();
    name = vhost.get("name").getAsString();
    url = vhost.get("url").getAsString();
  }

  @Override
  public void afterEach(ExtensionContext context) throws Exception {
    call("DELETE", "vhosts/" + name, Map.of());
  }

  /** Moves this vhost's clock, and lets its consumers answer at each deadline on the way. */
  void runFor(Duration span) throws Exception {
    control("clock/run-for", Map.of("seconds", span.toMillis() / 1000.0));
  }

  void control(String path, Map<String, ?> body) throws Exception {
    call("POST", "vhosts/" + name + "/" + path, body);
  }

  /** The bodies that wait in a queue. */
  List<String> messages(String queue) throws Exception {
    var messages = call("GET", "queues/" + name + "/" + queue + "/messages", Map.of());
    return messages.getAsJsonArray().asList().stream()
        .map(message -> message.getAsJsonObject().get("payload").getAsString())
        .toList();
  }

  private static JsonElement call(String method, String path, Map<String, ?> body)
      throws Exception {
    var request =
        HttpRequest.newBuilder(URI.create(API + path))
            .header("Authorization", "Basic " + LOGIN)
            .header("Content-Type", "application/json")
            .method(method, HttpRequest.BodyPublishers.ofString(new Gson().toJson(body)));
    var response = HTTP.send(request.build(), HttpResponse.BodyHandlers.ofString());
    var answer = JsonParser.parseString(response.body());
    if (response.statusCode() >= 300) {
      throw new AssertionError(answer.getAsJsonObject().get("reason").getAsString());
    }
    return answer;
  }
}
