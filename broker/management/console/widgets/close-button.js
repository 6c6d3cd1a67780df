// Closes a connection, from any page that shows it or one of its channels or consumers.

import { go, href } from "../core/address.js";
import { path, remove } from "../core/api.js";
import { live } from "../core/live.js";
import { hasTag, session } from "../core/session.js";
import { confirmAction } from "./dialog.js";
import { button } from "./parts.js";

export function closeButton({ name, user }, label, size) {
  const close = () =>
    confirmAction({
      title: "Close this connection?",
      text: `All channels of ${name} close, its unacknowledged messages return to their queues, and its exclusive queues are deleted. Many clients reconnect by themselves.`,
      action: "Close connection",
      async submit() {
        await remove(path`connections/${name}`);
        if (["connections", "channels"].includes(live.page.section)) go(href("connections"));
        return "Connection closed.";
      },
    });
  return (
    (hasTag("administrator") || user === session.user.name) &&
    button(label, close, { tone: ["risky", size] })
  );
}
