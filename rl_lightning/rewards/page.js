"use strict";
const keys = { ArrowLeft: "left", ArrowRight: "right", t: "tie", s: "skip", u: "undo" };
const element = (id) => document.getElementById(id);
const clips = ["left", "right"].map((side) => [side, element(`${side}-clip`)]);
let state = { question: null, can_undo: false };
let posting = false;
let newest = 0; // a reply to an earlier request is outdated
let failure = "";

// A question can be answered only once both of its clips are to be seen.
function enable() {
  const seen = state.question !== null && clips.every(([, image]) => image.complete && image.naturalWidth > 0);
  for (const word of Object.values(keys)) element(word).disabled = posting || !(word === "undo" ? state.can_undo : seen);
}

function show(next, message) {
  for (const [side, image] of next.question === state.question ? [] : clips) {
    image.removeAttribute("src");
    if (next.question !== null) image.src = `${next.question}/${side}.gif`;
  }
  state = next;
  clips.forEach(([side], i) => (element(`${side}-caption`).textContent = state.question ? state.captions[i] : ""));
  if (state.budget) element("count").textContent = `${state.answered} of ${state.budget} answered`;
  const idle = state.answered >= state.budget ? "That is all. Thank you." : "Training goes on. More clips will follow.";
  element("status").textContent = message || failure || (state.question === null ? idle : "");
  enable();
}

async function request(path, options) {
  const number = ++newest;
  try {
    const response = await fetch(path, options);
    if (options) failure = response.status === 507 ? await response.text() : "";
    if (response.status === 507) return;
    const next = await response.json();
    if (number === newest) show(next);
  } catch {
    show({ ...state, question: null, can_undo: false }, "The run has ended or stopped. The answers that are counted here are saved.");
  }
}

async function answer(word) {
  if (element(word).disabled) return;
  posting = true;
  enable();
  const body = JSON.stringify({ question: state.question, answer: word });
  await request("answer", { method: "POST", headers: { "Content-Type": "application/json" }, body });
  posting = false;
  enable();
}

for (const word of Object.values(keys)) element(word).addEventListener("click", () => answer(word));
for (const [, image] of clips) image.addEventListener("load", enable);
document.addEventListener("keydown", (event) => {
  const word = keys[event.key] || keys[event.key.toLowerCase()];
  if (!word || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  answer(word);
});
request("state");
setInterval(() => posting || request("state"), 500);
