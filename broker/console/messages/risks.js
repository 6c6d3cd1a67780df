// Why a queue would not keep the messages that are moved into it.

import { duration } from "../core/format.js";
import { effective } from "../core/settings.js";

/** Sentences, among falsy values. `arrivals` is one of a preview's `destinations`. */
export function risksIn(source, queue, arrivals) {
  const name = `'${queue.name}'`;
  const limit = (key) => Number(effective(queue, key) ?? Infinity);
  const [ttl, expires] = [limit("message-ttl"), limit("expires")];
  const fate = effective(queue, "dead-letter-exchange") == null ? "drops" : "dead-letters";
  const isLimited = Math.min(limit("max-length"), limit("max-length-bytes")) < Infinity;
  const refuses = effective(queue, "overflow")?.startsWith("reject-publish");
  const expiration = arrivals.shortest_expiration ?? Infinity;
  const turnsTransient = source.type === "quorum" && queue.type === "classic" && arrivals.transient;
  return [
    ttl === 0 && `${name} ${fate} a message that no consumer takes at once.`,
    ttl > 0 && ttl < Infinity && `${name} ${fate} a message after ${duration(ttl)}.`,
    expiration < ttl && `Some expire by themselves, the first ${duration(expiration)} from now.`,
    expires < Infinity && `${name} is deleted once it has been unused for ${duration(expires)}.`,
    queue.auto_delete && `${name} is deleted when its last consumer goes.`,
    source.durable && !queue.durable && `${name} is not durable, so a restart empties it.`,
    turnsTransient && `${name} is a classic queue, so a restart loses what is not persistent.`,
    isLimited && !refuses && `${name} ${fate} its oldest messages when new ones pass its limit.`,
  ];
}
