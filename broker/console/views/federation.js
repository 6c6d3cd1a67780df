import { href } from "../core/address.js";
import { path, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { withStraysShown } from "../core/format.js";
import { hasTag, inVhost, mayList, session } from "../core/session.js";
import { UPSTREAM_KEYS } from "../core/settings.js";
import { urisFrom, urisText, withoutSecrets } from "../core/uris.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { input, row, vhostField } from "../widgets/fields.js";
import {
  BACKLOG_COLUMN,
  linkEnd,
  makerOf,
  mayDefineLinks,
  newMaker,
  restartButton,
  stateColumn,
  uriHelp,
} from "../widgets/links.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { button, card, empty, heading, linkButton, nameText, pairs } from "../widgets/parts.js";
import { warnings } from "../widgets/review.js";
import { actionColumn, countColumn, list, vhostColumn } from "../widgets/table.js";

const target = ({ vhost, name }) => path`parameters/federation-upstream/${vhost}/${name}`;

/** `existing` is a parameter, as the API gives it. */
function openUpstreamForm(existing) {
  const { uri: stored, ...initial } = existing?.value ?? {};
  const more = pairEditor("Settings", { known: UPSTREAM_KEYS, initial });
  openForm({
    title: existing ? `Edit ${withStraysShown(existing.name)}` : "Add an upstream",
    vhost: existing?.vhost,
    action: existing ? "Save" : "Add upstream",
    body: () => [
      !existing &&
        row(input("Name", "name", { required: true }), vhostField(session.vhosts.filter(mayList))),
      input("URI", "uri", {
        class: "mono",
        required: true,
        value: urisText(stored),
        help: uriHelp(stored),
      }),
      more.render(),
    ],
    review: () => warnings(newMaker(existing)),
    async submit(values) {
      const value = { uri: urisFrom(values.uri, stored), ...more.value() };
      await put(target(existing ?? values), { value }, existing ? { value: existing.value } : null);
      if (existing) return `Upstream '${existing.name}' saved.`;
      return `Upstream '${values.name}' added. A policy chooses what is federated from it.`;
    },
  });
}

function destroy(upstream) {
  confirmAction({
    title: `Delete ${withStraysShown(upstream.name)}?`,
    vhost: upstream.vhost,
    text:
      "Its links stop. The queue that a federated exchange has at the upstream gathers no more, " +
      "and is deleted only if it is empty.",
    action: "Delete upstream",
    async submit() {
      await remove(target(upstream), { value: upstream.value });
      return `Upstream '${upstream.name}' deleted.`;
    },
  });
}

function links() {
  const here = ({ vhost, queue, exchange }) => linkEnd({ vhost, queue, exchange }, vhost);
  const there = ({ uri, vhost, type, ...link }) =>
    linkEnd({ uri, vhost: link.upstream_vhost, [type]: link[`upstream_${type}`] }, vhost);
  const restart = ({ vhost, id, node }) =>
    restartButton(
      () => path`federation-links/vhost/${vhost}/${id}/${node}/restart`,
      "Link restarted.",
    );
  const advice = "An exchange or a queue gets a link for each upstream that its policy names.";
  const toPolicies = () => hasTag("policymaker") && linkButton(href("policies"), "Go to policies");
  const rows = list({
    noun: "link",
    inner: true,
    source: () => inVhost("federation-links"),
    query: { backlog: true },
    key: ({ id }) => id,
    whenEmpty: () => empty("No links", advice, toPolicies()),
    columns: () => [
      { label: "Into", cell: here },
      vhostColumn(),
      { label: "Upstream", minor: true, sort: "upstream", cell: (link) => nameText(link.upstream) },
      { label: "From", cell: there, folds: (link) => ["From ", there(link)] },
      stateColumn("error"),
      BACKLOG_COLUMN,
      countColumn("Moved", "forwarded", true),
      actionColumn(restart),
    ],
  });
  return { load: rows.load, render: () => card("Links", rows.render()) };
}

function upstreams() {
  const address = ({ value }) => h("span.link-end", withoutSecrets(value.uri));
  const settings = ({ value: { uri, ...rest } }) => pairs(rest);
  const rows = list({
    noun: "upstream",
    inner: true,
    source: () => inVhost("parameters/federation-upstream"),
    whenEmpty: () => empty("No upstreams", "Add the broker or virtual host to fetch from."),
    columns: () => [
      { label: "Name", sort: "name", cell: (each) => [nameText(each.name), makerOf(each)] },
      vhostColumn(),
      { label: "URI", cell: address, folds: address },
      { label: "Settings", minor: true, cell: settings },
      actionColumn((each) => [
        button("Edit", () => openUpstreamForm(each), { tone: "small" }),
        button("Delete", () => destroy(each), { tone: "small risky" }),
      ]),
    ],
  });
  const add = () =>
    mayDefineLinks() && button("Add an upstream", () => openUpstreamForm(), { tone: "small" });
  return { load: rows.load, render: () => card("Upstreams", rows.render(), add()) };
}

export function federation() {
  const sections = [hasTag("monitoring") && links(), hasTag("policymaker") && upstreams()];
  const shown = sections.filter(Boolean);
  const about = "Exchanges and queues that fetch messages from their like on another broker.";
  return {
    title: "Federation",
    load: () => Promise.all(shown.map(({ load }) => load())),
    render: () => [heading("Federation", { about }), shown.map(({ render }) => render())],
  };
}
