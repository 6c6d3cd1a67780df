// node devices.mjs URL VERSION QOS NAME: a device and a service, which print what they receive.
import mqtt from "mqtt";

const [url, version, highestQos, name] = process.argv.slice(2);
const qos = Number(highestQos);

async function connect(role, options = {}) {
  const client = mqtt.connect(url, {
    clientId: `${role}-${name}`,
    username: "guest",
    password: "guest",
    protocolVersion: Number(version),
    reconnectPeriod: 0,
    ...options,
  });
  const inbox = [];
  let wake = () => {};
  client.on("message", (topic, body, packet) => {
    inbox.push({ topic: topic.slice(name.length + 1), body, packet });
    wake();
  });
  client.next = async () => {
    while (!inbox.length) await new Promise((resolve) => (wake = resolve));
    return inbox.shift();
  };
  client.connack = await new Promise((resolve, reject) => {
    client.once("connect", resolve).once("error", reject);
  });
  return client;
}

const lasting = { clean: false, properties: { sessionExpiryInterval: 60 } };
const away = await connect("service", lasting);
await away.subscribeAsync(`${name}/#`, { qos });
await away.endAsync();

const will = { topic: `${name}/state`, payload: "offline", qos: 1 };
const device = await connect("device", { will });
const properties = { responseTopic: `${name}/reply`, userProperties: { unit: "°C" } };
const numbers = Array.from({ length: 300 }, (_, number) => number);
await Promise.all(
  numbers.map((n) => device.publishAsync(`${name}/reading`, `${n}`, { qos, properties })),
);
await device.publishAsync(`${name}/image`, Buffer.alloc(200_000, 0xff), { qos });

const service = await connect("service", lasting);
console.log("session present:", service.connack.sessionPresent);
const readings = [];
for (const _ of numbers) readings.push(await service.next());
console.log("in order:", readings.every(({ body }, number) => `${body}` === `${number}`));
const { packet } = readings[0];
console.log("QoS:", packet.qos, "unit:", packet.properties?.userProperties?.unit ?? "none");
const image = await service.next();
console.log(image.topic, image.body.equals(Buffer.alloc(200_000, 0xff)));
device.end(true);
const last = await service.next();
console.log(last.topic, `${last.body}`);
await service.endAsync();
