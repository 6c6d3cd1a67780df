// Says why a list can have less than the totals, or a page offer no action.

import { href } from "../core/address.js";
import { someOf } from "../core/format.js";
import { hasTag, mayList, permissionIn, session, vhostsInView } from "../core/session.js";
import { empty, link, notice } from "./parts.js";

const closedVhosts = () => vhostsInView().filter((vhost) => !mayList(vhost));

export function unlistedNotice(things) {
  const closed = closedVhosts();
  const text = `The ${things} in ${someOf(closed)} are counted, but not listed: you have no permissions there.`;
  return closed.length > 0 && notice("info", text);
}

/** In place of `usual`, which would claim that there are none. */
export function emptyUnlessUnlisted(things, usual) {
  if (session.vhosts.length && !closedVhosts().length) return usual;
  return empty(`No ${things} that you may see`, "Ask an administrator for permissions.");
}

/** An administrator sees every virtual host, but works in one as any user does. */
export function noPermissionNotice(vhost) {
  if (!vhost || permissionIn(vhost) || !hasTag("administrator")) return null;
  return notice(
    "info",
    `You have no permissions in '${vhost}', so you can only look at its queues and exchanges. `,
    link(href("users", session.user.name), "Set a permission"),
  );
}
