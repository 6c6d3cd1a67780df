// Runs one tutorial pattern and prints what it received: node tutorials.mjs URL PATTERN NAME

import { randomBytes } from "node:crypto";
import { EventEmitter, on, once } from "node:events";
import { isDeepStrictEqual } from "node:util";
import amqp from "amqplib";

const [url, pattern, name] = process.argv.slice(2);
const connection = await amqp.connect(url);
const channel = await connection.createConfirmChannel();

const patience = () => ({ signal: AbortSignal.timeout(15_000) });

/** Starts a consumer, and returns a function that waits for its next delivery. */
async function consume(queue, options = { noAck: true }, through = channel) {
  const events = new EventEmitter();
  const deliveries = on(events, "delivery", patience());
  await through.consume(queue, (message) => events.emit("delivery", message), options);
  return async () => (await deliveries.next()).value[0];
}

async function privateQueue(options = {}) {
  return (await channel.assertQueue("", { exclusive: true, ...options })).queue;
}

async function boundQueue(...keys) {
  const queue = await privateQueue();
  for (const key of keys) await channel.bindQueue(queue, name, key);
  return queue;
}

/** Publishes, and resolves to whether the broker acknowledged. */
function publish(exchange, key, body, options = {}) {
  return new Promise((resolve) =>
    channel.publish(exchange, key, Buffer.from(body), options, (nack) => resolve(!nack)),
  );
}

async function route(type, keys, ...subscriptions) {
  await channel.assertExchange(name, type, { durable: false });
  const queues = new Map();
  for (const wanted of subscriptions) queues.set(wanted, await boundQueue(...wanted.split(" ")));
  for (const key of keys.split(" ")) await publish(name, key, key);
  for (const [wanted, queue] of queues) {
    const received = [];
    for (let message; (message = await channel.get(queue, { noAck: true })); ) {
      received.push(message.fields.routingKey);
    }
    console.log(`${wanted}: ${received.join(" ")}`);
  }
  await channel.deleteExchange(name);
}

const patterns = {
  async "hello-world"() {
    await channel.assertQueue(name, { durable: false });
    channel.sendToQueue(name, Buffer.from("Hello World!"));
    const next = await consume(name);
    console.log(`${(await next()).content}`);
    await channel.deleteQueue(name);
  },

  async "work-queue"() {
    const report = (worker, task) => {
      console.log(`${worker}: ${task.content} redelivered=${task.fields.redelivered}`);
      return task;
    };
    await channel.assertQueue(name, { durable: true });
    for (const task of [1, 2, 3, 4]) await publish("", name, `task-${task}`, { persistent: true });
    const other = await amqp.connect(url);
    const stuck = await other.createChannel();
    await stuck.prefetch(1);
    const held = await consume(name, {}, stuck);
    report("stuck", await held());
    const steady = await connection.createChannel();
    await steady.prefetch(1);
    const next = await consume(name, {}, steady);
    for (let task = 2; task <= 4; task++) steady.ack(report("steady", await next()));
    await other.close();
    steady.ack(report("steady", await next()));
    // Closing would put back whatever was not acknowledged.
    await steady.close();
    console.log(`left: ${(await channel.deleteQueue(name)).messageCount}`);
  },

  async "publish-subscribe"() {
    await channel.assertExchange(name, "fanout", { durable: false });
    const screen = await consume(await boundQueue("ignored"));
    const disk = await consume(await boundQueue(""));
    await publish(name, "", "first");
    await publish(name, "", "second");
    for (const [label, next] of Object.entries({ screen, disk })) {
      console.log(`${label}: ${(await next()).content} ${(await next()).content}`);
    }
    await channel.deleteExchange(name);
  },

  routing: () => route("direct", "info debug error warning", "error", "info warning error"),

  topics: () =>
    route(
      "topic",
      "quick.orange.rabbit lazy.orange.elephant quick.brown.fox lazy.pink.rabbit lazy",
      "*.orange.*",
      "*.*.rabbit lazy.#",
    ),

  async confirms() {
    const queue = await privateQueue();
    const depth = async () => (await channel.checkQueue(queue)).messageCount;
    for (let n = 0; n < 10; n++) await publish("", queue, "single");
    console.log(`one by one: ${await depth()}`);

    for (let n = 0; n < 100; n++) channel.sendToQueue(queue, Buffer.from("batch"));
    await channel.waitForConfirms();
    console.log(`batched: ${await depth()}`);

    await Promise.all(Array.from({ length: 1000 }, () => publish("", queue, "stream")));
    console.log(`asynchronous: ${await depth()}`);

    const returned = once(channel, "return", patience());
    await publish("", name, "lost", { mandatory: true });
    const [{ fields, content }] = await returned;
    console.log(`returned: ${fields.replyCode} ${fields.replyText} ${content}`);

    const full = await privateQueue({ maxLength: 1, overflow: "reject-publish" });
    await publish("", full, "fits");
    console.log(`full queue: acked=${await publish("", full, "refused")}`);
  },

  async "dead-letters"() {
    await channel.assertExchange(name, "direct", { durable: false });
    const nextLetter = await consume(await boundQueue("dead"));
    const causes = { rejected: {}, expired: { messageTtl: 20 }, maxlen: { maxLength: 0 } };
    for (const [cause, options] of Object.entries(causes)) {
      const queue = await privateQueue({
        deadLetterExchange: name,
        deadLetterRoutingKey: "dead",
        ...options,
      });
      await channel.bindQueue(queue, name, "work");
      await publish(name, "work", cause);
      if (cause === "rejected") channel.reject(await channel.get(queue), false);
      const { content, fields, properties } = await nextLetter();
      const [death] = properties.headers["x-death"];
      console.log(
        `${content}: key=${fields.routingKey} reason=${death.reason} count=${death.count}`,
        `routing-keys=${death["routing-keys"]}`,
      );
      await channel.deleteQueue(queue);
    }
    await channel.deleteExchange(name);
  },

  async rpc() {
    const requests = await privateQueue();
    const server = await connection.createChannel();
    await server.prefetch(1);
    await server.consume(requests, (request) => {
      const { replyTo, correlationId } = request.properties;
      server.sendToQueue(replyTo, Buffer.from(`${Number(request.content) ** 2}`), { correlationId });
      server.ack(request);
    });
    const replyTo = "amq.rabbitmq.reply-to";
    const nextReply = await consume(replyTo);
    for (const n of ["10", "20", "30"]) {
      await publish("", requests, n, { replyTo, correlationId: `call-${n}` });
      const reply = await nextReply();
      console.log(`${reply.properties.correlationId}: ${reply.content}`);
    }
  },

  async "large-message"() {
    const body = randomBytes(1_000_000);
    const headers = {
      text: "żółw",
      numbers: [-1, -300, 70_000, 2 ** 40, 2.25],
      nested: { price: { "!": "decimal", value: { places: 2, digits: 1234 } }, paid: true },
      when: { "!": "timestamp", value: 1_700_000_000 },
      bytes: Buffer.from([0, 255]),
      nothing: null,
    };
    const queue = await privateQueue();
    await publish("", queue, body, { headers });
    const message = await channel.get(queue, { noAck: true });
    console.log(`body intact: ${body.equals(message.content)}`);
    console.log(`headers intact: ${isDeepStrictEqual(headers, message.properties.headers)}`);
  },

  async "deleted-queue"() {
    await channel.assertQueue(name, { durable: false });
    const next = await consume(name, { consumerTag: "watcher" });
    await (await connection.createChannel()).deleteQueue(name);
    // amqplib reports the broker's cancel as a null delivery to that consumer.
    if ((await next()) === null) console.log("cancelled: watcher");
    channel.on("error", (refusal) => console.log(`passive declare: ${refusal.code}`));
    await Promise.allSettled([channel.checkQueue(name)]);
  },
};

await patterns[pattern]();
await connection.close();
