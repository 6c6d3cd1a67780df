import { get, path, previewOf, put, remove } from "../core/api.js";
import { withStraysShown } from "../core/format.js";
import { hasTag, inVhost, mayList, session } from "../core/session.js";
import { OPERATOR_POLICY_KEYS, POLICY_KEYS } from "../core/settings.js";
import { impactReview } from "../widgets/impact.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { input, row, select, vhostField } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { button, card, code, empty, heading, pairs } from "../widgets/parts.js";
import { absencesIn } from "../widgets/references.js";
import { together, warnings } from "../widgets/review.js";
import { actionColumn, list, vhostColumn } from "../widgets/table.js";

const TARGETS = [
  ["queues", "Queues"],
  ["classic_queues", "Classic queues"],
  ["quorum_queues", "Quorum queues"],
  ["streams", "Streams"],
  ["exchanges", "Exchanges"],
  ["all", "Queues and exchanges"],
];
const REGULAR = {
  resource: "policies",
  add: "Add a policy",
  tag: "policymaker",
  keys: POLICY_KEYS,
  advice:
    "Add one to give a TTL, a length limit or a dead-letter exchange to every queue whose name matches.",
};
const OPERATOR = {
  resource: "operator-policies",
  add: "Add an operator policy",
  tag: "administrator",
  keys: OPERATOR_POLICY_KEYS,
  advice: "An administrator can add one to set limits that no policy or argument can exceed.",
};

const fieldsOf = ({ name, vhost, ...fields }) => fields;

function openPolicyForm(kind, existing) {
  const definition = pairEditor("Definition", { known: kind.keys, initial: existing?.definition });
  const applies = (target) => (key) =>
    target === "all" ||
    key.startsWith("federation") ||
    (key === "alternate-exchange") === (target === "exchanges");
  const applyTo = existing?.["apply-to"] ?? "queues";
  // Its fields act together, so it is saved only if none of them has changed meanwhile.
  const save = ({ name = existing.name, vhost = existing.vhost, priority, ...rest }, address) => {
    const policy = { ...rest, priority: Number(priority), definition: definition.value() };
    const target = path`${kind.resource}/${vhost}/${name}`;
    return put(address(target), policy, existing ? fieldsOf(existing) : null);
  };
  openForm({
    title: existing ? `Edit ${withStraysShown(existing.name)}` : kind.add,
    vhost: existing?.vhost,
    action: "Save policy",
    body: (values) => [
      !existing &&
        row(input("Name", "name", { required: true }), vhostField(session.vhosts.filter(mayList))),
      input("Pattern", "pattern", {
        class: "mono",
        required: existing?.pattern !== "",
        value: existing?.pattern,
        help: "A regular expression for names, such as ^orders\\.",
      }),
      row(
        select("Apply to", "apply-to", TARGETS, { value: applyTo }),
        input("Priority", "priority", {
          type: "number",
          required: true,
          value: existing?.priority ?? 0,
          help: "Of those that match, only the highest applies.",
        }),
      ),
      definition.render(applies(values["apply-to"])),
    ],
    async review(values) {
      const { vhost } = existing ?? values;
      const impact = impactReview(await save(values, previewOf), vhost);
      return together(warnings(await absencesIn(vhost, definition.value())), impact);
    },
    async submit(values) {
      await save(values, (target) => target);
      const { name, vhost } = existing ?? values;
      return `Policy '${name}' saved in '${vhost}'.`;
    },
  });
}

function destroy(kind, policy) {
  const { vhost, name } = policy;
  const target = () => path`${kind.resource}/${vhost}/${name}`;
  confirmAction({
    title: `Delete ${withStraysShown(name)}?`,
    vhost,
    text: "What it applies to loses its settings at once, and another policy may take its place.",
    action: "Delete policy",
    review: async () => impactReview(await remove(previewOf(target()), fieldsOf(policy)), vhost),
    async submit() {
      await remove(target(), fieldsOf(policy));
      return `Policy '${name}' deleted.`;
    },
  });
}

function section(title, kind) {
  const actions = (policy) => [
    button("Edit", () => openPolicyForm(kind, policy), { tone: "small" }),
    button("Delete", () => destroy(kind, policy), { tone: "small risky" }),
  ];
  const definition = (policy) => pairs(policy.definition);
  const rows = list({
    noun: "result",
    inner: true,
    id: kind.resource,
    whenEmpty: () => empty(`No ${title.toLowerCase()}`, kind.advice),
    columns: () => [
      { label: "Name", sort: "name", cell: (p) => withStraysShown(p.name) },
      vhostColumn(),
      { label: "Pattern", cell: (p) => code(p.pattern) },
      {
        label: "Applies to",
        minor: true,
        cell: (p) => new Map(TARGETS).get(p["apply-to"]) ?? p["apply-to"],
      },
      { label: "Definition", cell: definition, folds: definition },
      { label: "Priority", minor: true, numeric: true, sort: "priority", cell: (p) => p.priority },
      hasTag(kind.tag) && actionColumn(actions),
    ],
  });
  let found;
  const mayAdd = () => hasTag(kind.tag) && session.vhosts.some(mayList);
  const add = button(kind.add, () => openPolicyForm(kind), { tone: "small" });
  return {
    load: async () => (found = await get(inVhost(kind.resource))),
    render: () => card(title, rows.render(found), mayAdd() && add),
  };
}

export function policies() {
  const sections = [section("Policies", REGULAR), section("Operator policies", OPERATOR)];
  const about =
    "Settings for all queues or exchanges whose names match, without declaring them anew.";
  return {
    title: "Policies",
    load: () => Promise.all(sections.map(({ load }) => load())),
    render: () => [heading("Policies", { about }), sections.map(({ render }) => render())],
  };
}
