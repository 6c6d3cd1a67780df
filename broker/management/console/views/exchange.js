import { exchangeId, go, href, mapHref } from "../core/address.js";
import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, exchangeName, plural } from "../core/format.js";
import { record } from "../core/history.js";
import { may } from "../core/session.js";
import { routesAs } from "../core/settings.js";
import { messageBrowser } from "../messages/browser.js";
import { openPublish } from "../messages/publish.js";
import { delayedActions } from "../messages/transfers.js";
import { bindingList, openBind } from "../widgets/bindings.js";
import { rateChart } from "../widgets/chart.js";
import { confirmAction } from "../widgets/dialog.js";
import { featureBadges, settingRows } from "../widgets/features.js";
import {
  aside,
  badge,
  button,
  card,
  empty,
  facts,
  heading,
  linkButton,
  tabs,
  vhostLabel,
} from "../widgets/parts.js";
import { EXCHANGE_TYPES } from "./exchanges.js";

function destroy({ vhost, name, messages_delayed: delayed }) {
  const held = delayed ? ` and ${plural(delayed, "delayed message")}` : "";
  confirmAction({
    title: `Delete ${name}?`,
    text: `Its bindings${held} go with it, and publishing to it will fail. This cannot be undone.`,
    action: "Delete exchange",
    async submit() {
      await remove(path`exchanges/${vhost}/${name}`);
      go(href("exchanges"));
      return `Exchange '${name}' deleted.`;
    },
  });
}

export function exchange(vhost, id, tab) {
  const name = id === "amq.default" ? "" : id;
  const address = href("exchanges", vhost, exchangeId(name));
  const target = () => path`exchanges/${vhost}/${exchangeId(name)}`;
  const isBrowsing = tab === "delayed";
  const outgoingRows = bindingList(
    "destination",
    "Messages published here go nowhere until you bind a queue.",
  );
  const incomingRows = bindingList("source");
  const browser = messageBrowser({
    vhost,
    source: () => `${target()}/delayed`,
    actions: delayedActions(vhost, name),
    whenEmpty: () =>
      empty(
        "No delayed messages",
        "Publish with an x-delay header, in milliseconds, and the message waits here.",
      ),
  });
  let exchange, outgoing, incoming;

  async function load() {
    const bindings = (end) => (name && !isBrowsing ? get(`${target()}/bindings/${end}`) : []);
    [exchange, outgoing, incoming] = await Promise.all([
      get(target()),
      bindings("source"),
      bindings("destination"),
      isBrowsing && browser.load(),
    ]);
    record(address, exchange);
  }

  function details() {
    const bind = () => openBind({ vhost, source: name }, routesAs(exchange));
    const add = may("read", vhost, name) && button("Add a binding", bind, { tone: "small" });
    const rows = [
      ["Type", [exchange.type, aside(EXCHANGE_TYPES[exchange.type])]],
      ...settingRows(exchange),
    ];
    return [
      h(
        ".columns",
        rateChart(address, { publish_in: "In", publish_out: "Out" }),
        card("Settings", facts(rows)),
      ),
      name
        ? card("Bindings", outgoingRows.render(outgoing), add)
        : card(
            "Bindings",
            empty(
              "Every queue, by its name",
              "The default exchange delivers to the queue that the routing key names.",
            ),
          ),
      incoming.length > 0 && card("Fed by other exchanges", incomingRows.render(incoming)),
    ];
  }

  function render() {
    const publish = () =>
      openPublish({ vhost, exchange: name, isDelayed: exchange.type === "x-delayed-message" });
    const isBuiltIn = !name || name.startsWith("amq.");
    const actions = [
      linkButton(
        mapHref(vhost, { focus: `exchange:${name}`, exchange: exchangeId(name) }),
        "Show on the map",
        "map",
      ),
      !isBuiltIn &&
        may("configure", vhost, name) &&
        button("Delete", () => destroy(exchange), { tone: "risky" }),
      !exchange.internal &&
        may("write", vhost, name) &&
        button("Publish", publish, { tone: "primary", symbol: "send" }),
    ];
    const about = [vhostLabel(vhost), badge(exchange.type, "exchange"), featureBadges(exchange)];
    const delayed = ["Delayed messages ", h("span.total", count(exchange.messages_delayed))];
    return [
      heading(exchangeName(name), { parent: ["exchanges", "Exchanges"], about, actions }),
      exchange.type === "x-delayed-message" &&
        may("read", vhost, name) &&
        tabs([
          [address, "Details", !isBrowsing],
          [`${address}/delayed`, delayed, isBrowsing],
        ]),
      isBrowsing ? browser.render() : details(),
    ];
  }

  return { title: exchangeName(name), load, render };
}
