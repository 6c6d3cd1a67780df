import { get, path, post, previewOf } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, someOf } from "../core/format.js";
import { stringify } from "../core/json.js";
import { session } from "../core/session.js";
import { changesText, impactReview } from "../widgets/impact.js";
import { confirmAction } from "../widgets/dialog.js";
import { input, select } from "../widgets/fields.js";
import { button, card, download, heading, notice } from "../widgets/parts.js";
import { reportFailure, toast } from "../widgets/toast.js";

const SECRETS =
  "Keep the file secret. It has the passwords of shovels and upstreams in clear, " +
  "and an export of the whole broker also has the users' password hashes.";

const target = (vhost) => (vhost ? path`definitions/${vhost}` : "definitions");
const scope = (label, name) =>
  select(label, name, [["", "The whole broker"], ...session.vhosts], { value: session.vhost });
const bullets = (texts) =>
  h(
    "ul",
    texts.map((text) => h("li", text)),
  );

const contentsOf = ({ imported }) =>
  Object.entries(imported)
    .map(([section, number]) => `${section}: ${count(number)}`)
    .join(", ") || "nothing";

function stepsNotice(tone, title, { steps }, action, total) {
  const shown = steps.filter((step) => step.action === action);
  const line = ({ subject, changes }) => [subject, h("small.changes", changesText(changes))];
  const more = total > shown.length && `${count(total - shown.length)} more are not listed.`;
  return total > 0 && notice(tone, title, bullets(shown.map(line)), more);
}

function importReview(preview, vhost) {
  const { replaced, notes, own_tags_lost: tags, administrators_left: administrators } = preview;
  const impact = impactReview(preview, vhost);
  const content = [
    h("p", `It has ${contentsOf(preview)}.`),
    !administrators && notice("warn", "No administrator would be left who can log in."),
    tags.length > 0 && notice("warn", `You would lose the tag ${someOf(tags)}, and be logged out.`),
    stepsNotice("warn", "It replaces:", preview, "change", replaced.count),
    stepsNotice("info", "It adds:", preview, "add", preview.added),
    !preview.steps.length && notice("info", "The broker has all of it already."),
    impact.content,
    notes.length > 0 && notice("info", bullets(notes)),
  ];
  const harm = { ...impact.harm, replaced: replaced.count };
  return { ...impact, content, harm, endsLogin: tags.length > 0 };
}

/** A browser will not read a file that was edited after it was chosen. */
async function contentOf(file) {
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch {
    throw new Error(`${file.name} has changed or gone since you chose it. Choose it again.`);
  }
}

async function exportFile(event) {
  const vhost = event.target.form.elements.from.value;
  try {
    download("leveret-definitions.json", `${stringify(await get(target(vhost)), 2)}\n`);
  } catch (error) {
    reportFailure(error);
  }
}

export function definitions() {
  let report = null;

  async function importFile(event) {
    event.preventDefault();
    const { elements } = event.target;
    const [file, into] = [elements.file.files[0], elements.into.value];
    report = null;
    // What is imported is what was previewed, whatever becomes of the file.
    const content = await contentOf(file).catch(reportFailure);
    elements.file.value = "";
    if (!content) return;
    confirmAction({
      title: `Import ${file.name}${into ? "" : " into the whole broker"}?`,
      vhost: into,
      action: "Import",
      review: async () => importReview(await post(previewOf(target(into)), content), into),
      async submit(_, { endsLogin }) {
        const answer = await post(target(into), content);
        report = { ...answer, said: `Imported ${file.name} (${contentsOf(answer)})` };
        if (endsLogin) toast([`${report.said}.`, ...answer.notes].join(" "), "warn");
      },
    });
  }

  function outcome({ said, notes }) {
    if (!notes.length) return notice("good", `${said}.`);
    return notice("warn", `${said}, with these notes:`, bullets(notes));
  }

  const render = () => [
    heading("Definitions", {
      about:
        "Users, virtual hosts, policies, queues, exchanges and bindings, in RabbitMQ's JSON format. No messages.",
    }),
    report && outcome(report),
    h(
      ".columns",
      card(
        "Export",
        h(
          "form.card-form",
          scope("Export from", "from"),
          notice("warn", SECRETS),
          button("Download", exportFile, { tone: "primary" }),
        ),
      ),
      card(
        "Import",
        h(
          "form.card-form",
          { onsubmit: importFile },
          scope("Import into", "into"),
          input("File", "file", { type: "file", accept: ".json,application/json", required: true }),
          h("button.button.primary", "Import…"),
        ),
      ),
    ),
  ];

  return { title: "Definitions", render };
}
