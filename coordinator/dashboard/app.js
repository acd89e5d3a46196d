// Chooses the page from the address, and shows whether the coordinator answers.

import { forgetToken, hasToken, session, setToken } from "./api.js";
import { showComparison } from "./compare_page.js";
import { moment } from "./format.js";
import { showJob } from "./job_page.js";
import { showJobs } from "./jobs_page.js";
import { showNodes } from "./nodes_page.js";
import { showSignIn } from "./sign_in_page.js";
import { setUpTheme } from "./theme.js";

const byId = (id) => document.getElementById(id);
let page = new AbortController();
let lastAnswer = null;

/** Takes the token of a link out of the address, so that it is not bookmarked or passed on. */
function takeLinkToken() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (!link.has("token")) return;
  setToken(link.get("token"));
  history.replaceState(null, "", link.has("job") ? `#/jobs/${encodeURIComponent(link.get("job"))}` : "#/");
}

function pathOfAddress() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

function showReach(problem) {
  if (!problem) lastAnswer = Date.now() / 1000;
  document.body.classList.toggle("offline", Boolean(problem));
  byId("live").firstChild.textContent = problem ? "Offline" : "Live";
  byId("outage").hidden = !problem;
  if (!problem) return;
  const cause = problem.status ? `The coordinator says: ${problem.message}.` : "The coordinator does not answer.";
  const age = lastAnswer ? ` This is how things stood at ${moment(lastAnswer)}.` : "";
  const text = `${cause}${age} Training does not depend on it. Trying again…`;
  if (byId("outage").textContent !== text) byId("outage").textContent = text;
}

function navigate(refusal) {
  takeLinkToken();
  page.abort();
  page = new AbortController();
  const main = byId("main");
  main.replaceChildren();
  document.body.classList.toggle("signed-out", !hasToken());
  if (!hasToken()) {
    showReach(null);
    return showSignIn(main, refusal, navigate);
  }
  const [first, ...rest] = pathOfAddress();
  const name = first === "nodes" || first === "compare" ? first : "jobs";
  for (const link of byId("pages").children) link.ariaCurrent = link.dataset.page === name ? "page" : null;
  if (name === "nodes") showNodes(main, page.signal);
  else if (name === "compare") showComparison(main, page.signal, rest.filter(Boolean));
  else if (rest[0]) showJob(main, page.signal, rest[0], rest[1]);
  else showJobs(main, page.signal);
}

function signOut(refusal) {
  forgetToken();
  navigate(refusal);
}

session.addEventListener("reach", (event) => showReach(event.detail));
session.addEventListener("refused", (event) => signOut(event.detail.message));
byId("sign-out").addEventListener("click", () => signOut());
addEventListener("hashchange", () => {
  navigate();
  scrollTo(0, 0);
  if (hasToken()) byId("main").focus({ preventScroll: true });
});
setUpTheme(byId("theme"));
navigate();
