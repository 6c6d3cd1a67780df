// Adding a shovel, and editing one.

import { path, put } from "../core/api.js";
import { withStraysShown } from "../core/format.js";
import { may, mayList, session } from "../core/session.js";
import { SHOVEL_KEYS } from "../core/settings.js";
import { urisFrom, urisText, vhostHere } from "../core/uris.js";
import { openForm } from "../widgets/dialog.js";
import { checkbox, input, row, select, vhostField } from "../widgets/fields.js";
import { newMaker, uriHelp } from "../widgets/links.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { absence } from "../widgets/references.js";
import { warnings } from "../widgets/review.js";

const KINDS = [
  ["queue", "Queue"],
  ["exchange", "Exchange"],
];
const SIDES = {
  src: { title: "Source", kinds: KINDS, keyHelp: "The binding key that chooses the messages." },
  dest: {
    title: "Destination",
    kinds: [...KINDS, ["own", "Each message's own exchange"]],
    keyHelp: "If empty, each message keeps its own.",
  },
};
const END_KEY = /^(src|dest)-(uri|queue|exchange|exchange-key)$/;

/** All of a parameter's value but its two ends. */
export const settingsOf = (value) =>
  Object.fromEntries(Object.entries(value).filter(([key]) => !END_KEY.test(key)));

const kindIn = (side, value) => ["queue", "exchange"].find((kind) => `${side}-${kind}` in value);

/** `stored` is the parameter's value, unless the shovel is new. */
function endFields(side, values, stored) {
  const { title, kinds, keyHelp } = SIDES[side];
  const firstKind = stored ? (kindIn(side, stored) ?? "own") : "queue";
  const kind = values[`${side}-kind`] ?? firstKind;
  const name = stored?.[`${side}-${firstKind}`];
  const key = stored?.[`${side}-exchange-key`];
  return [
    input(`${title} URI`, `${side}-uri`, {
      class: "mono",
      placeholder: "This virtual host",
      value: urisText(stored?.[`${side}-uri`]),
      help: side === "src" && uriHelp([stored?.["src-uri"] ?? [], stored?.["dest-uri"] ?? []].flat()),
    }),
    row(
      select(`${title} kind`, `${side}-kind`, kinds, { value: firstKind }),
      kind !== "own" &&
        input(`${title} name`, `${side}-name`, { required: name !== "", value: name }),
    ),
    kind !== "queue" && input(`${title} key`, `${side}-key`, { help: keyHelp, value: key }),
  ];
}

function endValue(side, values, vhost, stored) {
  const [uri, kind, name, key] = ["uri", "kind", "name", "key"].map((n) => values[`${side}-${n}`]);
  const here = `amqp:///${encodeURIComponent(vhost)}`;
  return {
    [`${side}-uri`]: uri.trim() ? urisFrom(uri, stored?.[`${side}-uri`]) : here,
    ...(kind !== "own" && { [`${side}-${kind}`]: name }),
    // An empty key that was stored is meant, since it replaces each message's own.
    ...((key || (key === "" && stored?.[`${side}-exchange-key`] === "")) && {
      [`${side}-exchange-key`]: key,
    }),
  };
}

function absentEnd(side, value) {
  const [vhost, kind] = [vhostHere(value[`${side}-uri`], "/"), kindIn(side, value)];
  const declares = kind === "queue" && !value[`${side}-predeclared`];
  const consequence = `The shovel ${declares ? "will declare it" : "waits until there is"}.`;
  return vhost && kind && absence(vhost, kind, value[`${side}-${kind}`], consequence);
}

/** Within this broker a shovel has its maker's rights, unless its URI names another user. */
function forbiddenEnd(side, value) {
  const [uri, kind] = [value[`${side}-uri`], kindIn(side, value)];
  const [vhost, name] = [vhostHere(uri, "/"), value[`${side}-${kind}`]];
  if (!vhost || !kind || uri.includes("@")) return null;
  const [right, needed] = side === "src" ? ["read", name] : ["write", kind === "queue" ? "" : name];
  const subject = `${side === "src" ? "read" : "publish to"} ${kind} '${withStraysShown(name)}'`;
  const consequence = "The shovel has your rights, so it will move nothing.";
  return !may(right, vhost, needed) && `You may not ${subject} in '${vhost}'. ${consequence}`;
}

/** `existing` is a parameter, as the API gives it. */
export function openShovelForm(existing) {
  const stored = existing?.value;
  const more = pairEditor("Settings", { known: SHOVEL_KEYS, initial: settingsOf(stored ?? {}) });

  function valueOf(values) {
    const { vhost } = existing ?? values;
    const waits = !existing && values["src-kind"] === "queue" && !values.declares;
    return {
      ...endValue("src", values, vhost, stored),
      ...endValue("dest", values, vhost, stored),
      ...(values.once && { "src-delete-after": "queue-length" }),
      ...(waits && { "src-predeclared": true }),
      ...more.value(),
    };
  }

  openForm({
    title: existing ? `Edit ${withStraysShown(existing.name)}` : "Add a shovel",
    vhost: existing?.vhost,
    action: existing ? "Save" : "Add shovel",
    body: (values) => [
      !existing &&
        row(input("Name", "name", { required: true }), vhostField(session.vhosts.filter(mayList))),
      endFields("src", values, stored),
      endFields("dest", values, stored),
      !existing &&
        values["src-kind"] !== "exchange" &&
        row(
          checkbox("Only what waits now", "once", { help: "Then the shovel deletes itself." }),
          checkbox("Declare a missing source", "declares", { help: "Otherwise it says so." }),
        ),
      more.render((key) => existing || key !== "src-predeclared"),
    ],
    async review(values) {
      const value = valueOf(values);
      const faultOf = (side) => forbiddenEnd(side, value) || absentEnd(side, value);
      return warnings(await Promise.all(Object.keys(SIDES).map(faultOf)), newMaker(existing));
    },
    async submit(values) {
      const { vhost, name } = existing ?? values;
      const expected = existing ? { value: stored } : null;
      await put(path`parameters/shovel/${vhost}/${name}`, { value: valueOf(values) }, expected);
      return existing ? `Shovel '${name}' saved.` : `Shovel '${name}' added to '${vhost}'.`;
    },
  });
}
