// Keeps the page current, and says so when it cannot.

import { charts } from "./charts.js";
import { EVENTS, services, tables, timeline } from "./details.js";
import { findings, headline, peerFindings } from "./findings.js";
import { age, clock, compact, count, duration, el, list, mebibytes, set, show, sum } from "./text.js";

/** @typedef {import("./findings.js").Finding} Finding */

const TIMEOUT = 4000;
const MAX_SAMPLES = 450;
const MAX_EVENTS_PER_KIND = 50;
const ICON_COLORS = { up: "2f9e6e", warn: "d9962b", down: "d9534a", lost: "8a8f98" };

/** @type {{ status?: Status, answeredAt?: number, lost?: string, peers: Peer[], samples: Sample[] }} */
const state = { peers: [], samples: [] };
/** Kept by kind, so that a frequent kind cannot push out the others. @type {Map<string, RiprapEvent[]>} */
const eventsByKind = new Map();
/** @type {EventSource | undefined} */
let stream;

/** @param {string} id */
const byId = (id) => /** @type {Element} */ (document.getElementById(id));
/** The page's own address may hold a password, which fetch refuses, or a proxy's prefix. @param {string} path */
const url = (path) => new URL(path, location.origin + location.pathname);

/** @param {string} path */
async function get(path, timeout = TIMEOUT) {
  const response = await fetch(url(path), { signal: AbortSignal.timeout(timeout) });
  if (!response.ok) throw new Error(`It answers ${response.status}: ${await response.text()}`);
  return response.json();
}

/** @type {(interval: number, work: () => Promise<void>) => Promise<never>} */
async function every(interval, work) {
  for (;;) {
    await work().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, interval));
  }
}

async function refresh() {
  try {
    const after = state.samples.at(-1)?.at ?? 0;
    const [status, samples] = await Promise.all([get("status"), get(`page/trends?after=${after}`)]);
    state.samples = [...state.samples, ...samples].slice(-MAX_SAMPLES);
    Object.assign(state, { status, answeredAt: Date.now(), lost: undefined });
  } catch (error) {
    const { name, message } = /** @type {Error} */ (error);
    state.lost = { TimeoutError: "It does not answer in time.", TypeError: "It cannot be reached." }[name] ?? message;
  }
  subscribe();
  render();
}

/** A hidden tab closes its event stream, because a browser allows only six connections to a host. */
function subscribe() {
  if (document.hidden || state.lost) stream?.close();
  else if (!stream || stream.readyState === EventSource.CLOSED) {
    stream = new EventSource(url("events?history=true"));
    for (const kind of Object.keys(EVENTS)) stream.addEventListener(kind, storeEvent);
  }
}

/** @param {MessageEvent} message */
function storeEvent({ data }) {
  // The stream's own failures are called "error" too, and have no data.
  const event = data && JSON.parse(data);
  if (!event?.id) return;
  const others = (eventsByKind.get(event.event) ?? []).filter(({ id }) => id !== event.id);
  eventsByKind.set(event.event, [...others, event].slice(-MAX_EVENTS_PER_KIND));
}

function render() {
  const { status, lost, peers, samples } = state;
  const isLive = status && !lost;
  const found = isLive ? [...findings(status), ...peerFindings(status, peers)] : [lostFinding()];
  const [tone, title] = [found[0]?.tone ?? "up", headline(found)];
  document.body.className = tone;
  document.title = `${title} · riprap`;
  const icon = `<svg xmlns="http://www.w3.org/2000/svg"><circle cx="50%" cy="50%" r="40%" fill="#${ICON_COLORS[tone]}"/></svg>`;
  set(byId("icon"), { href: `data:image/svg+xml,${encodeURIComponent(icon)}` });
  show(byId("headline"), [title]);
  show(byId("summary"), [isLive ? summary(status) : "What follows is out of date."]);
  show(
    byId("findings"),
    found.map((finding) => describe(finding, title)),
  );
  if (!status) return;

  const about = `${location.host} · ${status.version} · running ${duration(age(status, status.started_at))}`;
  show(byId("about"), [el("span", about), el("b.dot", lost ? "offline" : "live")]);
  show(byId("services"), services(status));
  show(byId("charts"), charts(status, samples));
  show(byId("tables"), tables(status, peers));
  show(byId("timeline"), timeline([...eventsByKind.values()].flat().sort((a, b) => b.id - a.id)));
}

/** @returns {Finding} */
function lostFinding() {
  return {
    tone: "lost",
    title: "This page has lost riprap",
    since: state.answeredAt ? new Date(state.answeredAt).toISOString() : null,
    doing: "Asking again every second. The fault may be in riprap, or on the way to it.",
    cause: state.lost,
  };
}

/** @param {Status} status */
function summary({ postgres, amqp, forwards }) {
  const clients = compact([
    postgres && count(postgres.clients, "Postgres client"),
    amqp && count(amqp.clients, "AMQP client"),
  ]);
  const parked = sum(compact([amqp, ...forwards]), "parked");
  return compact([
    clients.length > 0 && `${list(clients)} connected.`,
    postgres &&
      postgres.memory_bytes >= 2 ** 20 &&
      `Postgres clients hold ${mebibytes(postgres.memory_bytes)} of ${mebibytes(postgres.max_memory)}.`,
    parked > 0 && `${count(parked, "message")} parked since riprap started.`,
  ]).join(" ");
}

/** @type {(finding: Finding, headline: string) => Element} */
function describe({ tone, title, subject, since, doing, waiting, cause }, headline) {
  const isLost = tone === "lost";
  const now = state.status && !isLost ? Date.parse(state.status.now) : Date.now();
  const when = since && [el("strong", duration(now - Date.parse(since))), `since ${clock(since)}`];
  const facts = isLost
    ? { "Silent for": when, "What this page is doing": doing }
    : { "Down for": when, "What riprap is doing": doing, Waiting: waiting };
  const heading = compact([title !== headline && title, subject && el("code", subject)]);
  return el(
    `article.${tone}`,
    heading.length > 0 && el("h2", heading),
    el(
      "dl",
      Object.entries(facts).map(([term, text]) => text && el("div", el("dt", term), el("dd", text))),
    ),
    cause && el("p.cause", cause),
  );
}

every(1000, refresh);
// A separate loop, so that a slow peer delays nothing else. `refresh` reports failures of this replica.
every(5000, async () => {
  state.peers = (await get("status?peers=true", TIMEOUT * 2).catch(() => state)).peers;
});
