// The token, requests, and polling.

const TOKEN_KEY = "muster.token";

/** Sends "refused" when the token stops working, and "reach" whenever a poll succeeds or fails. */
export const session = new EventTarget();

export const hasToken = () => localStorage.getItem(TOKEN_KEY) !== null;
export const setToken = (token) => localStorage.setItem(TOKEN_KEY, token);
export const forgetToken = () => localStorage.removeItem(TOKEN_KEY);

export const jobRoute = (id, part = "") => `jobs/${encodeURIComponent(id)}${part && "/"}${part}`;

/** The browser's cache sends the ETag, so an answer that has not changed is not sent again. */
export async function get(route, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined));
  const response = await fetch(`api/v1/${route}?${query}`, {
    headers: { Authorization: `Bearer ${encodeURI(localStorage.getItem(TOKEN_KEY))}` },
    signal: AbortSignal.timeout(15000),
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

/**
 * Runs `refresh` until `signal` aborts, with a pause after each run, and not while the tab is hidden. `refresh` may
 * return a longer pause in seconds. The function returned asks for a run at once.
 */
export function poll(signal, refresh, onMissing = () => {}) {
  let wake = () => {};
  let hurried = false;
  const hurry = () => {
    hurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  (async () => {
    for (let first = true; !signal.aborted; first = false) {
      let pause = 1;
      hurried = false;
      if (first || !document.hidden) {
        let problem = null;
        try {
          pause = (await refresh()) ?? pause;
        } catch (error) {
          if (error.status === 404) onMissing(error);
          else problem = error;
        }
        if (signal.aborted) return;
        const refused = problem?.status === 401 || problem?.status === 403;
        session.dispatchEvent(new CustomEvent(refused ? "refused" : "reach", { detail: problem }));
      }
      if (hurried) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, pause * 1000);
      });
    }
  })();
  return hurry;
}
