// Which messages are selected: some by hand, or all that a listing covered but for some.

export function messageSelection() {
  // `{as_of, search, size}` once all are selected. `as_of` keeps later arrivals out.
  let whole = null;
  // Those that were ticked or, of a whole, unticked.
  const marked = new Set();
  const seen = new Map();

  const has = ({ id }) => marked.has(id) !== Boolean(whole);
  const size = () => (whole ? whole.size - marked.size : marked.size);

  function clear() {
    whole = null;
    marked.clear();
    seen.clear();
  }

  function set(messages, isSelected) {
    for (const message of messages) {
      seen.set(message.id, message);
      if (isSelected === Boolean(whole)) marked.delete(message.id);
      else marked.add(message.id);
    }
    if (size() <= 0) clear();
  }

  function takeWhole(listing) {
    whole = listing;
    marked.clear();
  }

  /** See transfers.js. */
  function pick() {
    const ids = [...marked];
    const selection = whole
      ? { all: true, as_of: whole.as_of, search: whole.search, except: ids }
      : { ids };
    return { selection, size: size(), messages: [...seen.values()].filter(has) };
  }

  return { has, size, clear, set, takeWhole, pick, asOf: () => whole?.as_of };
}
