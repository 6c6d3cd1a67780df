// Asks the broker where a message would go. Nothing is published.

import { exchangeId, nameOfExchangeId, readQuery, writeQuery } from "../core/address.js";
import { path, post } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { dateTime, exchangeName } from "../core/format.js";
import { parse, stringify } from "../core/json.js";
import { live } from "../core/live.js";
import { may } from "../core/session.js";
import { HEADERS } from "../core/settings.js";
import { outcomeNotice } from "../messages/outcomes.js";
import { openPublish } from "../messages/publish.js";
import { input, select } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { button, notice } from "../widgets/parts.js";
import { bindingId, bindingLabel, edgeId, nodeId } from "./graph.js";

const inQuery = (table) => Object.keys(table ?? {}).length > 0 && stringify(table);

/** The query that traces a message as the API lists it, with its time and its headers' types. */
export function traceQuery(message) {
  const { exchange, routing_key: key, properties, property_types: types, at } = message;
  // Of the other properties, routing can depend only on these.
  const { headers, message_id, correlation_id, timestamp } = properties;
  const hashed = parse(stringify({ message_id, correlation_id, timestamp }));
  const tables = Object.entries({ headers, types: types?.headers, properties: hashed });
  const given = tables.map(([name, table]) => [name, inQuery(table)]).filter(([, text]) => text);
  if (message.cause === "dead-letter") given.push(["died_in", stringify(message.died_in)]);
  return { exchange: exchangeId(exchange), key, at, ...Object.fromEntries(given) };
}

function tableIn(text) {
  try {
    return parse(text ?? "{}") ?? {};
  } catch {
    // An address that was cut short still opens the map.
    return {};
  }
}

const today = (at) =>
  `This traces the bindings as they are now. They may have been different on ${dateTime(at)}, when the message reached no queue.`;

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
    initial: tableIn(query.headers),
    types: tableIn(query.types),
    other: "Header",
    onchange: ask,
  });
  let { exchange = "", key = "" } = query;
  // When the message that is traced went astray, and its properties.
  let [at, hashed] = [Number(query.at), tableIn(query.properties)];
  // For a dead letter, the queues to which it may not return.
  let diedIn = query.died_in && Object.values(tableIn(query.died_in));
  let answer = null;
  let failure = "";
  let latest = 0;

  const name = () => nameOfExchangeId(exchange);

  async function load() {
    const mine = ++latest;
    let outcome = [null, ""];
    try {
      const asked = {
        routing_key: key,
        properties: { ...hashed, headers: headers.value() },
        property_types: { headers: headers.types() },
      };
      const letter = { ...asked, died_in: diedIn || null };
      const start = name();
      const route = exchange && (await post(path`exchanges/${vhost}/${exchange}/explain`, letter));
      if (route) outcome = [{ ...route, ...pathOf(start, route), asked }, ""];
    } catch (error) {
      outcome = [null, error.message];
    }
    if (mine === latest) [answer, failure] = outcome;
  }

  async function ask() {
    const { page } = live;
    await load();
    if (live.page !== page) return;
    const [table, types] = [answer?.asked.properties.headers, headers.types()].map(inQuery);
    writeQuery({ exchange, key, headers: table, types, at, properties: inQuery(hashed) });
    writeQuery({ died_in: diedIn && stringify(diedIn) });
    redraw();
  }

  function startAt(id) {
    exchange = id;
    return ask();
  }

  function verdict() {
    if (failure) return notice("bad", failure);
    if (!answer) return null;
    const detours = answer.steps
      .filter(({ alternate }) => alternate && answer.queues.length)
      .map(({ reason }) => ` It takes an alternate exchange, because ${reason}.`);
    return outcomeNotice(answer, false, detours);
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
      [key, at, hashed, diedIn] = ["", 0, {}, null];
      return startAt("");
    };
    const publish = () => openPublish({ vhost, exchange: name(), like: answer.asked, isDelayed });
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
      answer && at > 0 && notice("info", today(at)),
      verdict(),
    );
  }

  return { load, render, result: () => answer };
}
