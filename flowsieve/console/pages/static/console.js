// Progressive enhancement: live updates and bulk selection. Every page works without this script.
//
// An element with `data-live` and an id is a live region. When the store's change number differs from the page's, the
// script fetches the page again and patches each region in place, so that elements keep their state.

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 10000;
// The pause after a refresh is at least this multiple of its duration, so that open tabs cannot saturate the console.
const REFRESH_PAUSE_FACTOR = 3;
const MAX_PAUSE_MS = 10000;
const EDITABLE_CONTROLS = "textarea, select, input:not([type=hidden])";
const STATES_BY_STATUS = { 401: "signed-out", 404: "deleted", 503: "store-unavailable" };
const ROW_CHECKBOXES = "input[name=incident][type=checkbox]";

let changeNumber = document.body.dataset.changeNumber;
// A fetched page whose patch skipped selected text or a selected row, and must be applied again.
let deferredPage = null;
let isPatchIncomplete = false;

class HttpError extends Error {
  constructor(status) {
    super(`HTTP status ${status}`);
    this.status = status;
  }
}

async function fetchText(url) {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(url, { headers: { "X-Live-Update": "1" }, signal });
  if (!response.ok) throw new HttpError(response.status);
  return response.text();
}

function setConnectionState(state) {
  for (const element of document.querySelectorAll("[data-connection]")) {
    element.hidden = !element.dataset.connection.split(" ").includes(state);
  }
}

function hasSelectedText(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function hasFocus(node) {
  return node.contains(document.activeElement);
}

function isInUse(node) {
  return hasSelectedText(node) || node.querySelector?.(`${ROW_CHECKBOXES}:checked`);
}

function getNodeKey(node) {
  return node.getAttribute?.("id") ?? `${node.nodeName} ${node.getAttribute?.("class") ?? ""}`;
}

function patchAttributes(element, source) {
  for (const name of new Set([...element.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (name === "open" || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

function patchNode(node, source) {
  if (node.isEqualNode(source) || node.matches?.(EDITABLE_CONTROLS)) return;
  if (node.nodeType === Node.ELEMENT_NODE) {
    patchAttributes(node, source);
    patchChildren(node, source);
  } else if (hasSelectedText(node)) {
    isPatchIncomplete = true;
  } else {
    node.nodeValue = source.nodeValue;
  }
}

// Children are matched by id, or else in order among those of the same tag and class.
function patchChildren(parent, source) {
  const unmatchedByKey = new Map();
  for (const child of parent.childNodes) {
    const key = getNodeKey(child);
    unmatchedByKey.set(key, [...(unmatchedByKey.get(key) ?? []), child]);
  }
  const children = [...source.childNodes].map((sourceChild) => {
    const child = unmatchedByKey.get(getNodeKey(sourceChild))?.shift();
    if (child) patchNode(child, sourceChild);
    return child ?? document.importNode(sourceChild, true);
  });
  const retained = new Set();
  for (const child of [...unmatchedByKey.values()].flat()) {
    if (isInUse(child)) retained.add(child);
    else child.remove();
  }
  isPatchIncomplete ||= retained.size > 0;

  // Moving a node clears its focus and selection, so the other nodes move around such a node.
  let cursor = parent.firstChild;
  for (const child of children) {
    while (retained.has(cursor)) cursor = cursor.nextSibling;
    const isFollowing = cursor && cursor.compareDocumentPosition(child) & Node.DOCUMENT_POSITION_FOLLOWING;
    const isPinned = child.isConnected && isFollowing && (hasFocus(child) || hasSelectedText(child));
    if (child === cursor || isPinned) cursor = child.nextSibling;
    else parent.insertBefore(child, cursor);
  }
}

function patchPage(page) {
  isPatchIncomplete = false;
  for (const region of document.querySelectorAll("[data-live]")) {
    const source = page.getElementById(region.id);
    if (source) patchNode(region, source);
  }
  deferredPage = isPatchIncomplete ? page : null;
  document.title = page.title;
  updateBulkSelection();
}

async function refreshIfChanged() {
  const latestNumber = String(JSON.parse(await fetchText("/api/changes")).change_number);
  if (latestNumber === changeNumber) {
    if (deferredPage) patchPage(deferredPage);
    return;
  }
  const page = new DOMParser().parseFromString(await fetchText(document.body.dataset.refreshUrl), "text/html");
  // The error page of an unavailable store has no change number, and becomes the requested page.
  if (changeNumber === undefined) location.reload();
  else patchPage(page);
  changeNumber = latestNumber;
}

async function pollChanges() {
  let hasPreviousPollFailed = false;
  for (;;) {
    const startTime = performance.now();
    try {
      await refreshIfChanged();
      setConnectionState("live");
      hasPreviousPollFailed = false;
    } catch (error) {
      // One request without a response is no outage: a browser can abort it for a navigation or a download.
      if (error.status || hasPreviousPollFailed) setConnectionState(STATES_BY_STATUS[error.status] ?? "disconnected");
      hasPreviousPollFailed = true;
    }
    const pause = Math.min(REFRESH_PAUSE_FACTOR * (performance.now() - startTime), MAX_PAUSE_MS);
    await new Promise((resolve) => setTimeout(resolve, Math.max(POLL_INTERVAL_MS, pause)));
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}

function updateBulkSelection() {
  const checkboxes = [...document.querySelectorAll(ROW_CHECKBOXES)];
  const selectedCount = checkboxes.filter((checkbox) => checkbox.checked).length;
  for (const selectAll of document.querySelectorAll("[data-select-all]")) {
    selectAll.checked = selectedCount > 0 && selectedCount === checkboxes.length;
    selectAll.indeterminate = selectedCount > 0 && !selectAll.checked;
  }
  for (const label of document.querySelectorAll("[data-selected-count]")) {
    label.textContent = `${selectedCount} selected`;
  }
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-select-all]")) {
    for (const checkbox of document.querySelectorAll(ROW_CHECKBOXES)) checkbox.checked = target.checked;
  }
  updateBulkSelection();
  // The bar of bulk actions appears with the first selection, and can cover its row.
  if (target.matches(`${ROW_CHECKBOXES}:checked`) && target.form.querySelectorAll(":checked").length === 1) {
    target.scrollIntoView({ block: "nearest" });
  }
});

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-print]")) print();
});

addEventListener("pageshow", updateBulkSelection);
if (document.body.dataset.refreshUrl) pollChanges();
