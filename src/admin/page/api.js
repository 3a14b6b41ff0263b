// Requests to riprap, with the token that was typed into the page, if one was.

/** Only in memory. Until it is set, the browser sends the password with which it opened the page. */
let token = "";

/** A header holds bytes, and a token need not be ASCII. @param {string} text */
export function useToken(text) {
  token = String.fromCharCode(...new TextEncoder().encode(text.trim()));
}

export class TokenRefused extends Error {}

/** Throws an error whose message is a sentence. @param {string} path */
export async function ask(path, { method = "GET", timeout = 5000 } = {}) {
  // With the first header, a 401 does not make the browser open its own prompt, which would hang the request.
  const headers = { "riprap-page": "1", ...(token && { authorization: `Bearer ${token}` }) };
  // The page's own address may hold a password, which fetch refuses, or a proxy's prefix.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { method, headers, signal: AbortSignal.timeout(timeout) }).catch(({ name }) => {
    throw new Error(name === "TimeoutError" ? "riprap does not answer in time." : "riprap cannot be reached.");
  });
  if (response.status === 401) throw new TokenRefused("The admin token was refused.");
  if (response.ok) return response.json();
  const isReport = response.headers.get("content-type") === "application/json";
  throw new Error(
    `riprap answers ${response.status}: ${isReport ? (await response.json()).error : await response.text()}`,
  );
}
