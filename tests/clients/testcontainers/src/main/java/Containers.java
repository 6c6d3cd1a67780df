import com.github.dockerjava.api.command.CreateContainerCmd;
import com.github.dockerjava.api.model.PortBinding;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.time.Duration;
import java.util.Arrays;
import org.testcontainers.containers.RabbitMQContainer;
import org.testcontainers.utility.DockerImageName;
import org.testcontainers.utility.MountableFile;

/** Starts the image with both of Testcontainers' classes for RabbitMQ. Takes IMAGE and CONF. */
public class Containers {
    private static final Duration PATIENCE = Duration.ofMinutes(3);

    public static void main(String[] arguments) throws Exception {
        var image = DockerImageName.parse(arguments[0]).asCompatibleSubstituteFor("rabbitmq");
        configured(image, arguments[1]);
        declared(image);
    }

    static void configured(DockerImageName image, String file) throws Exception {
        try (var broker = new org.testcontainers.rabbitmq.RabbitMQContainer(image)) {
            broker.withRabbitMQConfigSysctl(MountableFile.forHostPath(file, 0644));
            broker.withCreateContainerCmdModifier(Containers::publishOnLoopback);
            broker.withStartupTimeout(PATIENCE).start();
            try (Connection connection = connect(broker.getAmqpUrl())) {
                System.out.println("channel_max " + connection.getChannelMax());
            }
        }
    }

    /** The older class, which declares things by running rabbitmqadmin in the container. */
    @SuppressWarnings("deprecation")
    static void declared(DockerImageName image) throws Exception {
        try (var broker = new RabbitMQContainer(image)) {
            broker.withExchange("shop", "fanout").withQueue("orders").withBinding("shop", "orders");
            broker.withCreateContainerCmdModifier(Containers::publishOnLoopback);
            broker.withStartupTimeout(PATIENCE).start();
            try (Connection connection = connect(broker.getAmqpUrl())) {
                Channel channel = connection.createChannel();
                channel.confirmSelect();
                channel.basicPublish("shop", "", null, "routed".getBytes());
                channel.waitForConfirmsOrDie();
                System.out.println(new String(channel.basicGet("orders", true).getBody()));
            }
        }
    }

    static void publishOnLoopback(CreateContainerCmd command) {
        var ports = Arrays.stream(command.getExposedPorts());
        command.getHostConfig().withPortBindings(
            ports.map(port -> PortBinding.parse("127.0.0.1::" + port)).toList());
    }

    static Connection connect(String url) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(url);
        return factory.newConnection();
    }
}
