import { get, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { stringify } from "../core/json.js";
import { session } from "../core/session.js";
import { confirmAction } from "../widgets/dialog.js";
import { input, select } from "../widgets/fields.js";
import { button, card, download, heading, notice } from "../widgets/parts.js";
import { reportFailure } from "../widgets/toast.js";

const target = (vhost) => (vhost ? path`definitions/${vhost}` : "definitions");
const scope = (label, name) => select(label, name, [["", "The whole broker"], ...session.vhosts]);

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

  function importFile(event) {
    event.preventDefault();
    const { file, into } = Object.fromEntries(new FormData(event.target));
    report = null;
    confirmAction({
      title: `Import ${file.name}?`,
      text: "What it defines is added. Users, permissions and policies of the same name are replaced.",
      action: "Import",
      async submit() {
        report = { name: file.name, ...(await post(target(into), file)) };
      },
    });
  }

  function outcome({ name, imported, notes }) {
    const counts = Object.entries(imported).map(([section, count]) => `${section}: ${count}`);
    const said = `Imported ${name} (${counts.join(", ") || "nothing"})`;
    if (!notes.length) return notice("good", `${said}.`);
    return notice(
      "warn",
      `${said}, with these notes:`,
      h(
        "ul",
        notes.map((note) => h("li", note)),
      ),
    );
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
          h("p.muted", "An export of the whole broker holds the users' password hashes."),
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
