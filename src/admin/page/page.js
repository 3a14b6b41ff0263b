// Keeps the page current, and says so when it cannot.

import { ask, TokenRefused, useToken } from "./api.js";
import { charts } from "./charts.js";
import { confirmEnd, endClient, forgetClients, holderList } from "./clients.js";
import { eventTotals, services, tables, timeline } from "./details.js";
import { age, announce, byId, compact, count, duration, el, list, mebibytes, set, show, sum } from "./text.js";
import { card, copyCommand, verdict } from "./troubles.js";

const MAX_SAMPLES = 450;
const MAX_EVENTS_PER_KIND = 50;
const MAX_HOLDERS = 10;
/** @type {Partial<Record<Severity, string>>} */
const ICON_COLORS = { ok: "2f9e6e", warning: "d9962b", down: "d9534a" };

/**
 * @type {{ status?: Status, withPeers?: Status, answeredAt?: number, failure?: Error, holders?: Client[],
 *   samples: Sample[], events: RiprapEvent[] }}
 */
const state = { samples: [], events: [] };

/** @type {(interval: number, work: () => Promise<void>) => Promise<never>} */
async function every(interval, work) {
  for (;;) {
    await work().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, interval));
  }
}

async function refresh() {
  try {
    const paths = ["status", `page/trends?after=${state.samples.at(-1)?.at ?? 0}`];
    const [status, samples, events] = await Promise.all(
      [...paths, `page/events?after=${state.events[0]?.id ?? 0}`].map((path) => ask(path)),
    );
    state.samples = [...state.samples, ...samples].slice(-MAX_SAMPLES);
    state.events = newestOfEachKind([...events.reverse(), ...state.events]);
    Object.assign(state, { status, answeredAt: Date.now(), failure: undefined });
  } catch (error) {
    state.failure = /** @type {Error} */ (error);
  }
  render();
}

/** So that a frequent kind cannot push out the others. @param {RiprapEvent[]} events */
function newestOfEachKind(events) {
  /** @type {Record<string, number>} */
  const kept = {};
  return events.filter(({ event }) => {
    kept[event] = (kept[event] ?? 0) + 1;
    return kept[event] <= MAX_EVENTS_PER_KIND;
  });
}

function render() {
  const { status, withPeers, failure, samples, events, holders } = state;
  const focused = document.activeElement;
  const isLive = status && !failure;
  const { headline, severity, troubles } = isLive ? verdict(status, withPeers) : lostVerdict();
  const now = isLive ? Date.parse(status.now) : Date.now();
  /** @param {boolean} areNotes */
  const cards = (areNotes) =>
    troubles.filter((it) => (it.severity === "note") === areNotes).map((it) => card(it, headline, now));
  forgetClients();
  document.body.className = isLive ? severity : "lost";
  document.title = `${headline} · riprap`;
  const color = (isLive && ICON_COLORS[severity]) || "8a8f98";
  const icon = `<svg xmlns="http://www.w3.org/2000/svg"><circle cx="50%" cy="50%" r="40%" fill="#${color}"/></svg>`;
  set(byId("icon"), { href: `data:image/svg+xml,${encodeURIComponent(icon)}` });
  show(byId("headline"), [headline]);
  show(byId("summary"), [isLive ? summary(status, Boolean(withPeers?.peers?.length)) : "What follows is out of date."]);
  show(byId("findings"), cards(false));
  show(byId("notes"), cards(true));
  byId("token").hidden = !(failure instanceof TokenRefused);
  byId("token-hint").hidden = !(status?.has_token && document.querySelector(".command"));
  if (status) {
    const about = `${location.host} · ${status.version} · running ${duration(age(status, status.started_at))}`;
    show(byId("about"), [el("span", about), el("b.dot", failure ? "offline" : "live")]);
    show(byId("services"), services(status));
    show(byId("charts"), charts(status, samples));
    const nobody = holders ? "No client holds a server connection or a message." : "The clients have not been listed.";
    show(byId("holders"), [holders?.length ? holderList(holders) : el("p.quiet", nobody)]);
    byId("clients").hidden = !status.postgres && !status.amqp;
    show(byId("tables"), tables(status, withPeers?.peers ?? []));
    show(byId("totals"), [eventTotals(status)]);
    show(byId("timeline"), timeline(events));
  }
  keepFocus(focused);
}

/** An element loses the focus if it is moved, hidden or removed. @param {Element | null} focused */
function keepFocus(focused) {
  if (!(focused instanceof HTMLElement) || focused === document.body) return;
  const target = focused.checkVisibility() ? focused : byId("headline");
  if (target !== document.activeElement) target.focus({ preventScroll: true });
}

/** @returns {Verdict} */
function lostVerdict() {
  const { failure, answeredAt } = state;
  if (failure instanceof TokenRefused) return { headline: "The token was refused", severity: "down", troubles: [] };
  const headline = "This page has lost riprap";
  const trouble = {
    kind: "lost",
    title: headline,
    since: answeredAt ? new Date(answeredAt).toISOString() : null,
    doing: "Asking again every second. The fault may be in riprap, or on the way to it.",
    cause: failure?.message ?? null,
  };
  const rest = { subject: null, replica: null, affected: [], holders: [], commands: [] };
  return { headline, severity: "down", troubles: [{ ...trouble, ...rest, severity: "unchecked" }] };
}

/** @type {(status: Status, hasPeers: boolean) => string} */
function summary({ postgres, amqp, dead_letter_queues }, hasPeers) {
  const clients = compact([
    postgres && count(postgres.clients, "Postgres client"),
    amqp && count(amqp.clients, "AMQP client"),
  ]);
  const parked = sum(dead_letter_queues, "depth");
  return compact([
    clients.length > 0 && `${list(clients)} connected${hasPeers ? " to this replica" : ""}.`,
    postgres &&
      postgres.memory_bytes >= 2 ** 20 &&
      `Postgres clients hold ${mebibytes(postgres.memory_bytes)} of ${mebibytes(postgres.max_memory)}.`,
    parked > 0 && `${count(parked, "message")} parked.`,
  ]).join(" ");
}

document.addEventListener("click", ({ target }) => {
  const button = target instanceof Element && target.closest("button");
  if (!button) return;
  const { end, copy, confirm } = button.dataset;
  if (end) confirmEnd(end);
  if (copy !== undefined) announce(copyCommand(button) ? "Copied the command." : "The command is selected.");
  if (confirm === "no") button.closest("dialog")?.close();
  else if (confirm) endClient(confirm === "cancel");
});

// The button that opened the dialog may have gone meanwhile.
byId("confirm").addEventListener("close", () => {
  if (document.activeElement === document.body || document.activeElement?.closest("dialog")) byId("headline").focus();
});

byId("token").addEventListener("submit", async (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (byId("token-input"));
  useToken(input.value);
  input.value = "";
  announce(
    await ask("status").then(
      () => "The token was accepted.",
      ({ message }) => message,
    ),
  );
});

every(1000, refresh);
// These involve the peers and have loops of their own, so that a slow peer delays nothing else. What they no longer
// know is dropped, and `refresh` reports the failure.
every(2000, async () => {
  state.withPeers = await ask("status?peers=true", { timeout: 10_000 }).catch(() => undefined);
});
// Listing takes time for each client, so a hidden tab does not ask.
every(1500, async () => {
  if (document.hidden) return;
  /** @type {Client[] | undefined} */
  const clients = await ask(`clients?limit=${MAX_HOLDERS}`, { timeout: 15_000 }).catch(() => undefined);
  state.holders = clients?.filter((client) => client.held_seconds !== null);
});
