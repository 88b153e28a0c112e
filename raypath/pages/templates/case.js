// A slide's viewers all show one view, which is a box in level-0 pixels.
for (const slide of document.querySelectorAll(".slide:has(.viewer)")) {
  const viewers = [...slide.querySelectorAll(".viewer svg")];
  const numbers = (text) => text.split(" ").map(Number);
  const whole = numbers(viewers[0].getAttribute("viewBox"));
  const narrowestPx = Math.min(whole[2] / 4, 128);
  let view = whole;

  // How many level-0 pixels lie along one of the screen's.
  const unit = () => 1 / viewers[0].getScreenCTM().a;
  const within = (value, low, high) => Math.min(Math.max(value, low), high);
  const pointOf = (event) =>
    new DOMPoint(event.clientX, event.clientY).matrixTransform(event.currentTarget.getScreenCTM().inverse());

  const show = (x, y, width, height) => {
    view = [
      within(x, whole[0] - width / 2, whole[0] + whole[2] - width / 2),
      within(y, whole[1] - height / 2, whole[1] + whole[3] - height / 2),
      width,
      height,
    ];
    for (const viewer of viewers) viewer.setAttribute("viewBox", view.join(" "));
    slide.style.setProperty("--unit", unit());
    for (const ruler of slide.querySelectorAll(".ruler")) {
      const umPerPx = unit() * slide.dataset.mpp;
      const power = 10 ** Math.floor(Math.log10(120 * umPerPx));
      const lengthUm = power * [5, 2, 1].find((step) => step * power <= 120.001 * umPerPx);
      ruler.style.width = `${lengthUm / umPerPx}px`;
      ruler.textContent = lengthUm < 1000 ? `${+lengthUm.toPrecision(1)} µm` : `${lengthUm / 1000} mm`;
    }
  };

  const zoom = (factor, { x, y } = { x: view[0] + view[2] / 2, y: view[1] + view[3] / 2 }) => {
    const scale = Math.max(view[2] / factor, narrowestPx) / view[2];
    if (view[2] * scale >= whole[2]) show(...whole);
    else show(x - (x - view[0]) * scale, y - (y - view[1]) * scale, view[2] * scale, view[3] * scale);
  };
  const pan = (rightPx, downPx) => show(view[0] + rightPx * unit(), view[1] + downPx * unit(), view[2], view[3]);

  for (const viewer of viewers) {
    let last;
    viewer.addEventListener("pointerdown", (event) => {
      viewer.setPointerCapture(event.pointerId);
      last = event;
    });
    viewer.addEventListener("pointermove", (event) => {
      if (!viewer.hasPointerCapture(event.pointerId)) return;
      pan(last.clientX - event.clientX, last.clientY - event.clientY);
      last = event;
    });
    viewer.addEventListener("dblclick", (event) => zoom(event.shiftKey ? 0.5 : 2, pointOf(event)));
    // The wheel alone scrolls the page, until a viewer has been clicked.
    viewer.addEventListener("wheel", (event) => {
      if (!(event.ctrlKey || event.metaKey || document.activeElement === viewer)) return;
      event.preventDefault();
      zoom(2 ** within(-event.deltaY / (event.deltaMode ? 6 : 200), -1, 1), pointOf(event));
    }, { passive: false });
    viewer.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: [-60, 0], ArrowRight: [60, 0], ArrowUp: [0, -60], ArrowDown: [0, 60] }[event.key];
      const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
      if (event.ctrlKey || event.metaKey || !(step || factor)) return;
      event.preventDefault();
      if (step) pan(...step);
      else zoom(factor);
    });
  }

  for (const button of slide.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => zoom(Number(button.dataset.zoom)));
  }
  for (const button of slide.querySelectorAll("[data-box]")) {
    const [x, y, width, height] = numbers(button.dataset.box);
    button.addEventListener("click", () => {
      const scale = Math.min(1, 2.5 * Math.max(width / whole[2], height / whole[3]));
      const [across, down] = [whole[2] * scale, whole[3] * scale];
      show(x + (width - across) / 2, y + (height - down) / 2, across, down);
    });
    // A top tile is laid on the overview, where it shows its detail once that is zoomed.
    const tile = button.querySelector("img");
    if (tile) {
      const image = document.createElementNS(viewers[0].namespaceURI, "image");
      for (const own of Object.entries({ x, y, width, height, href: tile.src, preserveAspectRatio: "none" })) {
        image.setAttribute(...own);
      }
      slide.querySelector(".shared g").append(image);
    }
  }

  const [toggle, opacity] = slide.querySelectorAll(".controls input");
  const paint = () => {
    slide.classList.toggle("bare", !toggle.checked);
    slide.style.setProperty("--opacity", opacity.value);
  };
  if (toggle) {
    slide.addEventListener("input", paint);
    paint();
  }
  new ResizeObserver(() => show(...view)).observe(viewers[0]);
  show(...whole);
}
