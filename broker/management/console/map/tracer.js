// Asks the broker where a message would go. Nothing is published.

import { exchangeId, readQuery, writeQuery } from "../core/address.js";
import { path, post } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { exchangeName, plural } from "../core/format.js";
import { parse, stringify } from "../core/json.js";
import { may } from "../core/session.js";
import { HEADERS } from "../core/settings.js";
import { describeRoute, openPublish } from "../messages/publish.js";
import { input, select } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { button, notice } from "../widgets/parts.js";
import { bindingId, bindingLabel, edgeId, nodeId } from "./graph.js";

function headersIn(query) {
  try {
    return parse(query.headers ?? "{}") ?? {};
  } catch {
    // An address that was cut short still opens the map.
    return {};
  }
}

function pathOf(start, { steps, queues }) {
  const lit = new Set([nodeId("exchange", start)]);
  const labels = new Map();
  const deadEnds = new Set();
  for (const { exchange, bindings, alternate } of steps) {
    const id = nodeId("exchange", exchange);
    lit.add(id);
    if (alternate) lit.add(edgeId("alternate", id, nodeId("exchange", alternate)));
    else if (!bindings.length && exchange) deadEnds.add(id);
    for (const binding of bindings) {
      const edge = bindingId(binding);
      lit.add(edge);
      labels.set(edge, [...(labels.get(edge) ?? []), bindingLabel(binding)]);
    }
  }
  for (const name of queues) {
    const [queue, consumers] = [nodeId("queue", name), nodeId("consumers", name)];
    lit
      .add(queue)
      .add(consumers)
      .add(edgeId("consumer", queue, consumers));
    if (!start) lit.add(edgeId("binding", nodeId("exchange", ""), queue));
  }
  return { lit, labels, deadEnds, byName: start ? [] : queues };
}

export function routeTracer(vhost) {
  const query = readQuery();
  const headers = pairEditor("Headers", {
    known: HEADERS,
    initial: headersIn(query),
    other: "Header",
    onchange: ask,
  });
  let { exchange = "", key = "" } = query;
  let answer = null;
  let failure = "";
  let latest = 0;

  const name = () => (exchange === "amq.default" ? "" : exchange);

  async function load() {
    const mine = ++latest;
    let outcome = [null, ""];
    try {
      const asked = { routing_key: key, headers: headers.value() };
      const start = name();
      const route = exchange && (await post(path`exchanges/${vhost}/${exchange}/explain`, asked));
      if (route) outcome = [{ ...route, ...pathOf(start, route), asked }, ""];
    } catch (error) {
      outcome = [null, error.message];
    }
    if (mine === latest) [answer, failure] = outcome;
  }

  async function ask() {
    await load();
    const table = answer?.asked.headers ?? {};
    writeQuery({ exchange, key, headers: Object.keys(table).length && stringify(table) });
    redraw();
  }

  function startAt(id) {
    exchange = id;
    return ask();
  }

  function verdict() {
    if (failure) return notice("bad", failure);
    if (!answer) return null;
    if (!answer.queues.length)
      return notice("warn", h("strong", "No queue would get it: "), `${answer.reason}.`);
    const detours = answer.steps
      .filter(({ alternate }) => alternate)
      .map(({ reason }) => ` It takes an alternate exchange, because ${reason}.`);
    return notice(
      "good",
      h("strong", `Reaches ${plural(answer.queues.length, "queue")}: `),
      `${describeRoute(answer)}.`,
      detours,
    );
  }

  /** `suggested` is the exchange to start from if a key is typed before one is chosen. */
  function render(exchanges, suggested) {
    const choices = [
      ["", "Choose…"],
      ...exchanges.map((each) => [exchangeId(each.name), exchangeName(each.name)]),
    ];
    const chosen = exchange && exchanges.find((each) => each.name === name());
    const isDelayed = chosen?.type === "x-delayed-message";
    const onKey = (event) => {
      key = event.target.value;
      return startAt(exchange || exchangeId(suggested));
    };
    const clear = () => {
      key = "";
      return startAt("");
    };
    const publish = () =>
      openPublish({ vhost, exchange: name(), key, headers: answer.asked.headers, isDelayed });
    return h(
      ".tracer",
      h(
        ".tracer-fields",
        select("Trace from exchange", "exchange", choices, {
          value: exchange,
          onchange: (event) => startAt(event.target.value),
        }),
        input("Routing key", "key", {
          class: "mono",
          value: key,
          oninput: onKey,
          autocomplete: "off",
          placeholder: "Type a key to light its path",
        }),
        headers.render((header) => header === "x-delay" && isDelayed),
        exchange &&
          h(
            ".actions",
            button("Clear", clear),
            answer &&
              chosen &&
              !chosen.internal &&
              may("write", vhost, name()) &&
              button("Publish…", publish, { symbol: "send" }),
          ),
      ),
      verdict(),
    );
  }

  return { load, render, result: () => answer };
}
