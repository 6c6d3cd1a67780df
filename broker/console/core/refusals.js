// The API refuses in RabbitMQ's words, which its tools expect. People get plainer ones.

const ARGUMENT = /^invalid arg '(.*?)' for .*? in vhost '.*'/.source;
const argument = (problem, words) => [new RegExp(`${ARGUMENT}${problem}$`, "s"), `'$1' ${words}.`];

const AGE = "must be a count and then Y, M, D, h, m or s, as in 7D. The case matters";

const PLAINER = [
  argument(": {value_negative,(.*)}", "cannot be negative, and $2 is"),
  argument(": {value_zero,0}", "must be more than 0"),
  argument(": {max_value_exceeded,(.*)}", "can be 255 at most"),
  argument(": {value_too_large,(.*)}", "can be ten years at most"),
  argument(': "expected integer, got \\w+"', "must be a whole number"),
  argument(": {unacceptable_type,(\\w+)}", "has the wrong type of value"),
  argument(": routing_key_but_no_dlx_defined", "needs a dead-letter exchange too"),
  argument(": invalid_max_age", AGE),
  [/^.* is not a valid value for 'max-age'$/s, `'max-age' ${AGE}.`],
  argument(": invalid_\\w+", "is not one of the choices that it has"),
  argument(': "(.*)"', "is refused: $2"),
  argument(" of queue type rabbit_stream_queue", "does not apply to a stream"),
  argument(" of queue type rabbit_(\\w+)_queue", "does not apply to a $2 queue"),
  argument(": (expected .*)", "is refused: $2"),
  [/^invalid type '\w+' for arg '(.*?)' in .*/s, "'$1' must be text."],
  [/^invalid property '(auto-delete|non-durable)' for .*/s, "Only a classic queue can be $1."],
  [/^Invalid x-match field .*/s, "'x-match' must be all, any, all-with-x or any-with-x."],
  [/^cannot obtain exclusive access to locked (.*?)\. It could .*/s, "The $1 is exclusive."],
  [/^no policy provided$/, "A policy needs at least one setting."],
  [/^vhost_or_user_not_found$/, "That user or virtual host no longer exists."],
  [/^Not Found$/, "It does not exist, or no longer does."],
  [/^Not_Authorized$/, "Wrong user name or password."],
  [/^Not management user$/, "This user needs a tag, such as management, to use the console."],
  [/^Not (administrator|monitor) user$/, "You lack the tag that this takes."],
  [/^User not authorised to access virtual host$/, "You have no permissions in this virtual host."],
];

export function plainWords(reason) {
  const known = PLAINER.find(([pattern]) => pattern.test(reason));
  return known
    ? reason.replace(...known)
    : reason.replace(/^[a-z]/, (first) => first.toUpperCase());
}
