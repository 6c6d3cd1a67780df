// Sends itself some messages through the broker, and returns what it has seen.
async ({ url, name, login }) => {
  const client = new StompJs.Client({ brokerURL: url, connectHeaders: login, reconnectDelay: 0 });
  const refusal = await new Promise((resolve) => {
    client.onConnect = () => resolve(null);
    client.onStompError = (frame) => resolve(frame.body);
    client.activate();
  });
  if (refusal) return refusal;
  const seen = [];
  await new Promise((resolve) => {
    const destination = `/queue/${name}`;
    const take = (message) => {
      const isBinary = message.headers["content-type"] === "application/octet-stream";
      seen.push(isBinary ? [...message.binaryBody] : message.body.slice(0, 20));
      message.ack();
      if (message.headers.note) resolve(seen.push(message.headers.note));
    };
    client.subscribe(destination, take, { ack: "client-individual", "prefetch-count": "1" });
    client.publish({ destination, body: "naïve 鍵" });
    client.publish({ destination, body: "é".repeat(300000) });
    const headers = { "content-type": "application/octet-stream" };
    client.publish({ destination, headers, binaryBody: new Uint8Array([255, 0, 254]) });
    const transaction = client.begin();
    client.publish({ destination, body: "last", headers: { transaction: transaction.id, note: "a:b" } });
    transaction.commit();
  });
  await client.deactivate();
  return seen;
}
