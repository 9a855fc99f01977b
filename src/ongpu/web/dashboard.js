// Fetches the parts that the server makes, and keeps them fresh. A run's log is only ever text.
const LOG_KEPT = 200_000;
const element = (id) => document.getElementById(id);
const pause = (ms) => new Promise((done) => setTimeout(done, ms));
let view = new AbortController();

async function ask(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.token}`, ...options.headers };
  const answer = await fetch(path, { ...options, headers });
  if (answer.status === 401) {
    delete localStorage.token;
    show();
  }
  if (answer.ok) return answer;
  const { findings } = await answer.json();
  throw new Error(findings.map((one) => one.message + (one.fix ? ` (${one.fix})` : "")).join("\n"));
}

// `step` returns how long to wait for the next.
async function repeat(step) {
  const { signal } = view;
  let trouble = "";
  while (!signal.aborted) {
    let wait = 500;
    try {
      if (!document.hidden) {
        wait = await step(signal);
        if (trouble) element("trouble").textContent = trouble = "";
      }
    } catch (problem) {
      if (signal.aborted) return;
      trouble = problem instanceof TypeError ? "The server does not answer." : problem.message;
      element("trouble").textContent = trouble;
      wait = 3000;
    }
    await pause(wait);
  }
}

function keepFresh(id, path, wait) {
  let shown = null;
  element(id).innerHTML = '<p class="summary">Asking…</p>';
  repeat(async (signal) => {
    const html = await (await ask(path, { signal })).text();
    const isInUse = getSelection().toString() || element(id).querySelector("button:disabled");
    if (html !== shown && !(isInUse && shown)) element(id).innerHTML = shown = html;
    return wait();
  });
}

const mark = (name) => element("details").querySelector(".top")?.dataset[name] === "True";

// As a terminal would leave it: no colours, and only the last state of a progress bar.
function plain(text) {
  const lines = text.replace(/\x1b\[[0-9;?]*[A-Za-z]|[\b]/g, "").split("\n");
  return lines.map((line) => line.replace(/\r+$/, "").split("\r").at(-1)).join("\n");
}

function followLog(run, stream) {
  const box = element(stream);
  let [offset, text] = [-LOG_KEPT, ""];
  box.textContent = "";
  repeat(async (signal) => {
    element("logs").hidden = !mark("hasLog");
    const answer = await ask(`parts/runs/${run}/logs?stream=${stream}&offset=${offset}`, { signal });
    const news = await answer.text();
    const [next, size] = ["Offset", "Size"].map((name) => +answer.headers.get(`Ongpu-${name}`));
    offset = size - next > LOG_KEPT ? -LOG_KEPT : next;
    element("logs").hidden = !mark("hasLog");
    if (news) {
      const isAtItsEnd = box.scrollHeight - box.scrollTop < box.clientHeight + 30;
      box.textContent = plain((text = (text + news).slice(-LOG_KEPT)));
      if (isAtItsEnd) box.scrollTop = box.scrollHeight;
    }
    return mark("final") && !news ? 10_000 : 1000;
  });
}

const currentRun = () => location.hash.match(/^#\/runs\/([\w-]+)$/)?.[1];

function show() {
  const given = location.hash.match(/^#token=([\w.~+/=-]+)$/);
  if (given) {
    localStorage.token = given[1];
    history.replaceState(null, "", "#/");
  }
  view.abort();
  view = new AbortController();
  const run = currentRun();
  const wanted = !localStorage.token ? "login" : run ? "run" : "overview";
  for (const id of ["login", "overview", "run", "refusal", "logs"]) element(id).hidden = id !== wanted;
  element("trouble").textContent = "";
  document.title = run ? `${run} · ongpu` : "ongpu";
  if (wanted === "overview") {
    keepFresh("gpus", "parts/gpus", () => 15_000);
    keepFresh("runs", "parts/runs", () => 3000);
  } else if (wanted === "run") {
    keepFresh("details", `parts/runs/${run}`, () => (mark("final") ? 60_000 : 3000));
    for (const stream of ["stdout", "stderr"]) followLog(run, stream);
  }
}

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = event.target.querySelector("input").value.trim().replace(/.*#token=/, "");
  if (/^[\w.~+/=-]+$/.test(token)) localStorage.token = token;
  event.target.reset();
  show();
});

element("details").addEventListener("click", async ({ target }) => {
  const [action, run] = [target.dataset.action, currentRun()];
  // "Run again" asks too, since it takes the place of "Cancel" when a run ends.
  if (!action || !confirm(target.dataset.question)) return;
  target.disabled = true;
  try {
    // The key is kept until an answer has come, so that a second click makes no second run.
    const kept = `key of ${action} ${run}`;
    sessionStorage[kept] ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    const headers = { "Idempotency-Key": sessionStorage[kept] };
    const made = await (await ask(`v1/runs/${run}/${action}`, { method: "POST", headers })).json();
    delete sessionStorage[kept];
    if (made.id === run) show();
    else location.hash = `#/runs/${made.id}`;
  } catch (problem) {
    const said = problem instanceof TypeError ? "No answer came. It is safe to try again." : problem.message;
    Object.assign(element("refusal"), { hidden: false, textContent: said });
    target.disabled = false;
  }
});

addEventListener("hashchange", show);
show();
