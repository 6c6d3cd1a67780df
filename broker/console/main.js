// Starts the console: the login form, or the shell around the page that the address names.

import { h, mount, redraw } from "./core/dom.js";
import { live, open, startPolling } from "./core/live.js";
import { resume, session, whenLoginChanges } from "./core/session.js";
import { pageFor } from "./routes.js";
import { shell } from "./shell.js";
import { loadWaysIn, login } from "./views/login.js";
import { closeDialogs, dialogs } from "./widgets/dialog.js";
import { dismissOldToasts, toast, toasts } from "./widgets/toast.js";

function showPage() {
  closeDialogs();
  dismissOldToasts();
  open(session.user ? pageFor(location.hash) : null);
  redraw();
}

let leader = null;

function announceTakeover() {
  const before = session.user && leader;
  leader = live.overview?.node ?? before;
  if (before && leader !== before) toast(`Node ${leader} has taken over from ${before}.`, "warn");
}

function render() {
  announceTakeover();
  return [session.user ? shell() : h("div", { key: "login" }, login()), dialogs(), toasts()];
}

loadWaysIn();
await resume();
mount(document.getElementById("app"), render);
whenLoginChanges(showPage);
addEventListener("hashchange", () => {
  showPage();
  scrollTo(0, 0);
  document.querySelector("main")?.focus({ preventScroll: true });
});
addEventListener("resize", redraw);
addEventListener("keydown", (event) => {
  const typing = event.target.closest("input:not([type=checkbox]), textarea, select, dialog");
  const search = document.querySelector("main input[type=search]");
  if (event.key === "/" && search && !typing && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.focus();
  }
});
showPage();
startPolling();
