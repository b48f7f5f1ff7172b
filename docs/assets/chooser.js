// "Pin, copy or map?": adds up measured steps, as src/pagelocked/checking/strategies.py does.
(() => {
  const { strategies, machines, closeEnough } = JSON.parse(
    document.getElementById("chooser-data").textContent,
  );
  const form = document.getElementById("chooser");
  const choice = document.getElementById("choice");

  function interpolate(curve, bytes) {
    if (bytes <= curve[0][0]) return curve[0][1];
    const found = curve.findIndex(([size]) => size >= bytes);
    const above = found < 0 ? curve.length - 1 : found;
    const [[left, low], [right, high]] = [curve[above - 1], curve[above]];
    const seconds = low + ((high - low) * (bytes - left)) / (right - left);
    return bytes > right ? Math.max(seconds, high) : seconds;
  }

  function predict(strategy, { machine, bytes, direction, transfers, rereads }) {
    if (strategy.name !== "map" && bytes > machine.gpuBytes) return Infinity;
    const [first, further, reread] = strategy[direction].map((step) =>
      interpolate(machine.curves[step], bytes),
    );
    return first + (transfers - 1) * further + transfers * rereads * reread;
  }

  const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

  function duration(seconds) {
    const rounded = Number(seconds.toPrecision(2));
    const scales = [[1, "s"], [1e-3, "ms"]];
    const [scale, unit] = scales.find(([least]) => rounded >= least) ?? [1e-6, "µs"];
    return `${digits.format(rounded / scale)}\u00a0${unit}`;
  }

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function row({ name, title, seconds }, best, longest) {
    const fits = Number.isFinite(seconds);
    const bar = element("span", { className: "bar" });
    bar.style.width = `${fits ? (100 * seconds) / longest : 0}%`;
    const made = element(
      "tr",
      { className: name === best.name ? "winner" : "" },
      element("th", { scope: "row" }, title, bar),
      element("td", {}, fits ? duration(seconds) : "too large for the GPU"),
    );
    Object.assign(made.dataset, { strategy: name, seconds });
    return made;
  }

  function caveats({ machine, bytes }, best) {
    const measured = Object.values(machine.curves)[0].at(-1)[0];
    return [
      machine.checked,
      best.name === "threads" && "A program's first transfer.py call also pays a set-up, given below.",
      bytes > measured && `Sizes over ${measured / 2 ** 20} MiB are extrapolated, and less certain.`,
      bytes > (machine.ramBytes ?? Infinity) / 2 && "That is most of the RAM: better to work through it in pieces.",
    ].filter(Boolean);
  }

  function verdict([best, ...others]) {
    const ties = others.filter(({ seconds }) => seconds <= closeEnough * best.seconds);
    const tied = ties.map(({ title }) => ` “${title}” is about as fast.`).join("");
    return [element("strong", {}, `${best.title}:`), ` about ${duration(best.seconds)} in all.${tied}`];
  }

  function readForm() {
    const fields = form.elements;
    const wrong = [...fields].find((field) => !field.validity.valid);
    if (wrong) return { fault: `${wrong.labels[0].firstChild.data.trim()}: ${wrong.validationMessage}` };
    const machine = machines[fields.machine.selectedIndex];
    const bytes = fields.size.valueAsNumber * Number(fields.unit.value);
    if (machine.ramBytes && bytes > machine.ramBytes) {
      return { fault: "An array of that size does not fit in this machine's RAM." };
    }
    const [transfers, rereads] = [fields.transfers.valueAsNumber, fields.rereads.valueAsNumber];
    return { machine, bytes, direction: fields.direction.value, transfers, rereads };
  }

  const status = element("p", { className: "answer" });
  status.setAttribute("role", "status");
  const details = element("div", {});

  function show() {
    const workload = readForm();
    let listing = "";
    if (workload.fault) {
      status.replaceChildren(workload.fault);
      details.replaceChildren();
    } else {
      const timed = strategies.map((each) => ({ ...each, seconds: predict(each, workload) }));
      const ranked = [...timed].sort((a, b) => a.seconds - b.seconds || 0);
      const longest = Math.max(...timed.map(({ seconds }) => seconds).filter(Number.isFinite));
      const headings = ["Strategy", "Predicted"].map((each) => element("th", { scope: "col" }, each));
      status.replaceChildren(...verdict(ranked));
      details.replaceChildren(
        element(
          "table",
          {},
          element("thead", {}, element("tr", {}, ...headings)),
          element("tbody", {}, ...timed.map((each) => row(each, ranked[0], longest))),
        ),
        element("p", { className: "byline" }, caveats(workload, ranked[0]).join(" ")),
      );
      listing = `${ranked[0].name}-${workload.direction}`;
    }
    for (const each of document.querySelectorAll(".strategy")) each.hidden = each.id !== listing;
  }

  choice.replaceChildren(status, details);
  form.hidden = false;
  form.addEventListener("input", show);
  form.addEventListener("submit", (event) => event.preventDefault());
  window.addEventListener("pageshow", show); // the browser may restore earlier values
  show();
})();
