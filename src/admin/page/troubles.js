// The cards under the headline. riprap works the troubles out; these only lay them out.

import { holderList } from "./clients.js";
import { clock, compact, duration, el, keyed, set } from "./text.js";

/** The worst first. @type {Severity[]} */
const SEVERITIES = ["down", "warning", "unchecked", "ok", "note"];

/**
 * The peers are asked less often than this replica, so only their troubles are taken from that answer.
 * @type {(own: Status, withPeers?: Status) => Verdict}
 */
export function verdict(own, withPeers) {
  /** @param {{ severity: Severity }} it */
  const rank = (it) => SEVERITIES.indexOf(it.severity);
  const theirs = withPeers?.troubles.filter((it) => it.replica || it.kind === "peer_silent") ?? [];
  const troubles = [...own.troubles, ...theirs].sort((a, b) => rank(a) - rank(b));
  const worst = theirs.find((it) => rank(it) <= rank(own) && it.severity !== "note");
  if (!worst || !withPeers) return { ...own, troubles };
  const isCurrent = withPeers.severity === worst.severity;
  return { headline: isCurrent ? withPeers.headline : worst.title, severity: worst.severity, troubles };
}

/** `now` is in milliseconds since 1970. @type {(trouble: Trouble, headline: string, now: number) => Element} */
export function card(trouble, headline, now) {
  const { kind, severity, title, subject, replica, since, doing, affected, cause, holders, commands } = trouble;
  const isParked = kind === "parked";
  const length = isParked ? "The oldest for" : severity === "down" ? "Down for" : "For";
  const facts = {
    [length]: since && [el("strong", duration(now - Date.parse(since))), `since ${clock(since)}`],
    [isParked ? "Causes" : "Affected"]:
      affected.length > 0 && affected.map((line) => el("p", line.replace(/(\d) (s|min|h|d)\b/g, "$1\u00a0$2"))),
    [kind === "lost" ? "What this page is doing" : "What riprap is doing"]: doing,
  };
  const heading = compact([
    title !== headline && el("span", title),
    subject && el("code", subject),
    replica && el("code", `replica ${replica}`),
  ]);
  const article = el(
    `article.${severity}`,
    heading.length > 0 && keyed("heading", el("h2", heading)),
    el(
      "dl",
      Object.entries(facts).map(([term, text]) => text && keyed(term, el("div", el("dt", term), el("dd", text)))),
    ),
    cause && keyed("cause", el("p.cause", cause)),
    holders.length > 0 && keyed("holders", holderList(holders)),
    commands.map(suggestion),
  );
  return keyed(JSON.stringify([kind, subject, replica]), article);
}

/** @param {Suggestion} suggestion */
function suggestion({ purpose, command }) {
  const copy = set(el("button", "Copy"), { "data-copy": "", "aria-label": `Copy the command: ${purpose}` });
  // A line may then break between words, but not after the dashes of a flag.
  const words = addressed(command)
    .split(/( +)/)
    .map((word) => (word.trim() ? el("span", word) : word));
  return keyed(purpose, el("div.command", el("p", purpose), el("pre", el("code", words)), copy));
}

/** Sends a command to the address at which this page reached riprap. The flag goes ahead of any `--`. @param {string} command */
function addressed(command) {
  const url = new URL(".", location.origin + location.pathname).href.replace(/\/$/, "");
  const word = /^[\w./:-]+$/.test(url) ? url : `'${url.replaceAll("'", "'\\''")}'`;
  return command.replace(/ --|$/, (rest) => ` --admin=${word}${rest}`);
}

/** Selects the command too, since a page without HTTPS has no `navigator.clipboard`. @param {Element} button */
export function copyCommand(button) {
  const code = button.parentElement?.querySelector("code");
  if (code) getSelection()?.selectAllChildren(code);
  return document.execCommand("copy");
}
