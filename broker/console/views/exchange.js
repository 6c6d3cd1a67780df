import {
  exchangeId,
  go,
  href,
  listHref,
  mapHref,
  nameOfExchangeId,
  traceHref,
} from "../core/address.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, exchangeName, plural, withStraysShown } from "../core/format.js";
import { withHistory } from "../core/history.js";
import { may } from "../core/session.js";
import { routesAs } from "../core/settings.js";
import { messageBrowser } from "../messages/browser.js";
import { openPublish } from "../messages/publish.js";
import { delayedActions } from "../messages/transfers.js";
import { bindingList, openBind } from "../widgets/bindings.js";
import { rateChart } from "../widgets/chart.js";
import { confirmLoss } from "../widgets/impact.js";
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
import { lossCard, publisherList } from "../widgets/traffic.js";
import { noPermissionNotice } from "../widgets/unlisted.js";
import { EXCHANGE_TYPES } from "./exchanges.js";

function destroy({ vhost, name }) {
  const held = ({ messages }) => (messages ? ` and ${plural(messages, "delayed message")}` : "");
  confirmLoss({
    title: `Delete ${withStraysShown(name)}?`,
    vhost,
    action: "Delete exchange",
    target: path`exchanges/${vhost}/${name}`,
    describe: (found) =>
      `It has ${plural(found.bindings, "binding")}${held(found)}, which go with it. Publishing to it will fail.`,
    finish() {
      go(listHref("exchanges"));
      return `Exchange '${name}' deleted.`;
    },
  });
}

export function exchange(vhost, id, tab) {
  const name = nameOfExchangeId(id);
  const address = href("exchanges", vhost, exchangeId(name));
  const target = () => path`exchanges/${vhost}/${exchangeId(name)}`;
  const isBrowsing = tab === "delayed";
  const outgoingRows = bindingList(
    "destination",
    "Messages published here go nowhere until you bind a queue.",
  );
  const incomingRows = bindingList("source");
  const publishers = publisherList({ omit: "Through" });
  const browser = messageBrowser({
    vhost,
    source: () => `${target()}/delayed`,
    actions: (pick) => delayedActions(exchange, pick),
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
      get(target(), withHistory()),
      bindings("source"),
      bindings("destination"),
      isBrowsing && browser.load(),
    ]);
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
        rateChart(exchange, { publish_in: "In", publish_out: "Out" }),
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
      h(".columns", card("Publishers", publishers.render(exchange.incoming)), lossCard(exchange)),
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
      may("read", vhost, name) &&
        linkButton(traceHref(vhost, { exchange: exchangeId(name) }), "Trace", "trace"),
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
      noPermissionNotice(vhost),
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
