// The clients that hold something, and the confirmation before one is ended.

import { ask } from "./api.js";
import { announce, byId, compact, count, duration, el, keyed, set, show } from "./text.js";

/** Each client that is on the page, by its id. @type {Map<string, Client>} */
const listed = new Map();
const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));

/** Call it before the page is drawn again. */
export const forgetClients = () => listed.clear();

/** @param {Client[]} clients */
export function holderList(clients) {
  const rows = clients.map((client) => {
    listed.set(String(client.id), client);
    const label = `End client ${client.id}, ${nameOf(client)}`;
    const end = set(el("button", "End…"), { "data-end": String(client.id), "aria-label": label });
    return keyed(String(client.id), el("li", describe(client), end));
  });
  return el("ul.holders", rows);
}

/** @param {Client} client */
const nameOf = (client) => client.application_name || client.connection_name || client.user;

/** @param {Client} client */
function describe(client) {
  const { id, user, address, port, replica, state, pinned, unsettled, statement, queues } = client;
  const from = port === null ? address : `${address} port ${port}`;
  const what = unsettled === undefined ? "a connection" : count(unsettled, "message");
  const holding = `has held ${what} for ${duration((client.held_seconds ?? 0) * 1000)}`;
  const doing = compact([state.replaceAll("_", " "), pinned && `pinned by ${pinned}`, holding]).join(", ");
  const who = compact([`${user} on ${client.database ?? client.vhost}`, `from ${from}`, `id ${id}`]);
  const work = statement || queues?.join(", ");
  return el(
    "div",
    el("p", el("b", el("bdi", nameOf(client))), " ", el("span", doing)),
    el("p.quiet", compact([...who, replica && `replica ${replica}`]).join(" · ")),
    work && el("code", work),
  );
}

/** The dialog keeps the client as it was, so that no refresh can change whom it is about. @param {string} id */
export function confirmEnd(id) {
  const client = listed.get(id);
  if (!client) return;
  const isPostgres = client.protocol === "postgres";
  const effect = isPostgres
    ? "Its connection is closed, and its open transaction is rolled back."
    : "Its connection is closed, and its unacknowledged messages go back to their queues.";
  show(byId("confirm-client"), [describe(client)]);
  show(byId("confirm-effect"), [effect]);
  byId("confirm-cancel").hidden = !isPostgres || client.state !== "active";
  dialog.dataset.id = id;
  dialog.showModal();
}

/** @param {boolean} onlyCancel */
export async function endClient(onlyCancel) {
  const { id } = dialog.dataset;
  dialog.close();
  try {
    await ask(`kill?id=${id}${onlyCancel ? "&cancel=true" : ""}`, { method: "POST", timeout: 15_000 });
    announce(onlyCancel ? `Cancelled the statement of client ${id}.` : `Ended client ${id}.`);
  } catch (error) {
    announce(`That did not work. ${/** @type {Error} */ (error).message}`);
  }
}
