// Makes and updates elements. Every string becomes a text node or an attribute's value, and is never parsed.

const SVG_TAGS = new Set(["svg", "polyline"]);

const shown = (children) =>
  children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false && child !== "");

function setAttribute(element, name, value) {
  // The content policy forbids the style attribute, but not the object behind it.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value === true ? "" : value);
}

/** el("p.small.muted", {title: "..."}, children...). The attributes may be left out, and `onX` adds a listener. */
export function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value !== undefined) setAttribute(element, name, value);
  }
  for (const child of shown(rest)) element.append(child);
  return element;
}

function morph(old, fresh) {
  if (old === fresh) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.textContent !== fresh.textContent) old.textContent = fresh.textContent;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  if (old.type === "checkbox") old.checked = fresh.checked;
  update(old, [...fresh.childNodes]);
}

/**
 * Gives `parent` these children by changing the ones that it has, so that focus, selection, scrolling and open details
 * survive. Listeners are not carried over: put them on `parent`.
 */
export function update(parent, ...children) {
  const fresh = shown(children).map((child) => (child instanceof Node ? child : document.createTextNode(child)));
  const old = [...parent.childNodes];
  fresh.forEach((child, i) => (i < old.length ? morph(old[i], child) : parent.append(child)));
  for (const extra of old.slice(fresh.length)) extra.remove();
}
