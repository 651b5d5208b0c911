/** Return an element with `attributes` and `children`. Strings become text, never markup. */
function createElement(tag, attributes = {}, ...children) {
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Return the URL of the section on `source` in the page of `subject`. */
function getReportUrl(prefix, subject, source) {
  return `${prefix}${encodeURIComponent(subject)}.html#${encodeURIComponent(source)}`;
}

