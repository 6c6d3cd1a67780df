// Closes a connection, from any page that shows it or one of its channels or consumers.

import { go, listHref } from "../core/address.js";
import { path, remove } from "../core/api.js";
import { peerAddress } from "../core/format.js";
import { live } from "../core/live.js";
import { hasTag, session } from "../core/session.js";
import { confirmAction } from "./dialog.js";
import { button } from "./parts.js";

/** `leaves` is for a page that goes with the connection. */
export function closeButton(connection, label, { size, leaves } = {}) {
  const { name, user, vhost, user_provided_name: given } = connection;
  const whose = `${given ? `'${given}' at ` : ""}${peerAddress(connection)}`;
  const close = () =>
    confirmAction({
      title: "Close this connection?",
      vhost,
      text: `All channels of ${whose} close, its unacknowledged messages return to their queues, and its exclusive queues are deleted. Many clients reconnect by themselves.`,
      action: "Close connection",
      async submit() {
        await remove(path`connections/${name}`);
        if (leaves) go(listHref(live.page.section));
        return "Connection closed.";
      },
    });
  return (
    (hasTag("administrator") || user === session.user.name) &&
    button(label, close, { tone: ["risky", size] })
  );
}
