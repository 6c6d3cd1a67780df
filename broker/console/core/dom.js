// Views describe the page with `h`, and `redraw` changes only what differs. That is what keeps
// focus, typed text and selections through a refresh. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
// These change under the user's hand, so the description is applied to them every time.
const CONTROLLED = new Set(["checked", "indeterminate"]);

class Description {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

const drawn = new WeakMap();
let root = null;
let scheduled = false;

/**
 * `h("a.button", {href}, "Text")`. Besides attributes, props may hold `on...` handlers (a redraw
 * follows each), a `style` object, a `key` that identifies a row, and `mounted(element)`.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const props = children[0]?.constructor === Object ? { ...children.shift() } : {};
  props.class = [...classes, ...[props.class].flat(2)].filter(Boolean).join(" ") || null;
  return new Description(tag || "div", props, children);
}

export function mount(element, render) {
  root = { element, render };
  redraw();
}

export function redraw() {
  if (scheduled || !root) return;
  scheduled = true;
  queueMicrotask(() => {
    scheduled = false;
    const focused = document.activeElement;
    const created = [];
    patchChildren(root.element, [root.render()], created);
    // A row that changes place loses the focus.
    if (focused?.isConnected && document.activeElement === document.body) {
      focused.focus({ preventScroll: true });
    }
    for (const element of created) drawn.get(element).props.mounted?.(element);
  });
}

// A child without a key is known by its place among the nested arrays, absent ones included.
function flatten(children, path, found) {
  children.forEach((child, index) => {
    if (Array.isArray(child)) flatten(child, `${path}${index}.`, found);
    else if (child instanceof Description) {
      const id = `${path}${child.tag}:${child.props.key ?? `#${index}`}`;
      found.set(found.has(id) ? `${id}#${index}` : id, child);
    } else if (child != null && child !== false && child !== "") {
      found.set(`${path}${index}`, String(child));
    }
  });
  return found;
}

function patchChildren(parent, children, created) {
  const wanted = flatten(children, "", new Map());
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const id = drawn.get(node)?.id;
    if (wanted.has(id)) kept.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [id, child] of wanted) {
    const node = kept.get(id) ?? create(parent, child, created);
    if (typeof child !== "string") patchElement(node, child, created);
    else if (node.data !== child) node.data = child;
    drawn.set(node, { id, props: child.props });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(parent, child, created) {
  if (typeof child === "string") return document.createTextNode(child);
  const element =
    child.tag === "svg" || parent.namespaceURI === SVG
      ? document.createElementNS(SVG, child.tag)
      : document.createElement(child.tag);
  created.push(element);
  return element;
}

function patchElement(element, { props, children }, created) {
  const before = drawn.get(element)?.props ?? {};
  // First, because a select can only take the value of an option that it has.
  patchChildren(element, children, created);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (CONTROLLED.has(name)) element[name] = Boolean(value);
    else if (value !== before[name]) setProp(element, name, value);
  }
}

function setProp(element, name, value) {
  if (name === "key" || name === "mounted") return;
  if (name.startsWith("on")) {
    element[name] = (event) => {
      const result = value?.(event);
      // A redraw between a checkbox's click and its change would undo the tick.
      if (event.type !== "change" && event.target.type === "checkbox") return;
      redraw();
      if (result instanceof Promise) result.finally(redraw);
    };
  } else if (name === "style") {
    for (const [property, setting] of Object.entries(value ?? {})) {
      element.style.setProperty(property, setting);
    }
  } else if (name === "value" && element.matches("input, textarea, select")) {
    if (element.value !== String(value ?? "")) element.value = value ?? "";
  } else if (name === "defaultChecked") element.defaultChecked = Boolean(value);
  else if (name.startsWith("aria-") && value != null) element.setAttribute(name, value);
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
