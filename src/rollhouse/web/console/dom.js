// Describes elements, and changes the page to match. An element that stays is changed in place, so it keeps the focus,
// its scrolling and a click that has begun. All text reaches the page as text nodes, never as markup.

const SVG_TAGS = new Set(["svg", "path", "title"]);
const PROPERTIES = new Set(["value", "checked"]);
const described = new WeakMap();

// Among the `props`, `key` tells the items of a list apart, and `draw` is called with an element that it fills itself.
export const h = (tag, props, ...children) => ({ tag, props: props ?? {}, children });

export function render(parent, ...children) {
  const focused = document.activeElement;
  const restoreSelection = savedSelection();
  patchChildren(parent, children);
  if (document.activeElement === document.body && focused?.isConnected) focused.focus({ preventScroll: true });
  restoreSelection();
}

// A child's identity is its key, or else its place. One that is left out keeps its place, so the others keep theirs.
function flattened(children, path = "") {
  return children.flatMap((child, n) => {
    if (Array.isArray(child)) return flattened(child, `${path}${n}.`);
    if (child == null || typeof child === "boolean" || child === "") return [];
    const node = typeof child === "object" ? child : { text: String(child) };
    return [{ ...node, id: `${node.tag} ${path}${node.props?.key == null ? n : `=${node.props.key}`}` }];
  });
}

function patchChildren(parent, children) {
  const wanted = flattened(children);
  const present = new Map([...parent.childNodes].map((element) => [described.get(element)?.id, element]));
  const elements = wanted.map((node) => {
    const element = present.get(node.id) ?? created(node);
    present.delete(node.id);
    return element;
  });
  const kept = new Set(elements);
  for (const element of [...parent.childNodes]) if (!kept.has(element)) element.remove();
  let next = parent.firstChild;
  elements.forEach((element, n) => {
    if (element === next) next = next.nextSibling;
    else parent.insertBefore(element, next);
    patch(element, wanted[n]);
  });
}

function created({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

// Only what is described differently is written, so that what a person has typed stays.
function patch(element, node) {
  const before = described.get(element)?.props ?? {};
  described.set(element, node);
  if (!node.tag) {
    if (element.data !== node.text) element.data = node.text;
    return;
  }
  const { draw, ...props } = node.props;
  if (!draw) patchChildren(element, node.children);
  for (const name of new Set([...Object.keys(before), ...Object.keys(props)])) {
    const value = props[name];
    if (value === before[name] || name === "key" || name === "draw") continue;
    if (name.startsWith("on") || PROPERTIES.has(name)) element[name] = value ?? "";
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  draw?.(element);
}

// A browser drops the part of a selection whose text changes, as "3 s ago" does.
function savedSelection() {
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  const within = (node, offset) => Math.min(offset, node.length ?? node.childNodes.length);
  return () => {
    const hasMoved = selection.anchorOffset !== anchorOffset || selection.focusOffset !== focusOffset;
    if (isCollapsed || !hasMoved || !anchorNode.isConnected || !focusNode.isConnected) return;
    selection.setBaseAndExtent(anchorNode, within(anchorNode, anchorOffset), focusNode, within(focusNode, focusOffset));
  };
}
