// Draws the loss curve and the map of predictions.

// Red, green and blue, for each class.
const COLORS = [[0, 114, 178], [230, 159, 0], [0, 158, 115]];
// The map has this many cells on a side, and reaches this far from the origin.
const CELLS = 48;
const REACH = 3;
// The curve's axis goes from 2 down to 10 to the power of minus this.
const DECADES = 4;

/** The x and y of each cell's centre, row by row. */
export const GRID = Float32Array.from({ length: 2 * CELLS * CELLS }, (_, i) => {
  const cell = i >> 1;
  const place = i % 2 ? Math.floor(cell / CELLS) : cell % CELLS;
  return ((2 * place + 1) / CELLS - 1) * REACH;
});

export function drawCurve(canvas, rounds, lastStep) {
  const pen = canvas.getContext("2d");
  const [left, right, top, bottom] = [110, canvas.width - 50, 30, canvas.height - 60];
  const depth = (loss) => Math.log10(2 / loss) / (Math.log10(2) + DECADES);
  const x = (step) => left + (step / lastStep) * (right - left);
  const y = (loss) => top + Math.min(depth(loss), 1) * (bottom - top);
  const line = (corners) => {
    pen.beginPath();
    for (const corner of corners) pen.lineTo(...corner);
    pen.stroke();
  };

  pen.reset();
  Object.assign(pen, { font: "22px system-ui", fillStyle: "#888", strokeStyle: "#8886" });
  Object.assign(pen, { textAlign: "right", textBaseline: "middle" });
  for (let decade = 0; decade <= DECADES; decade++) {
    const loss = 10 ** -decade;
    line([[left, y(loss)], [right, y(loss)]]);
    pen.fillText(loss.toFixed(decade), left - 14, y(loss));
  }
  pen.textAlign = "center";
  for (let step = 0; step <= lastStep; step += lastStep / 4) pen.fillText(step, x(step), bottom + 30);
  Object.assign(pen, { strokeStyle: `rgb(${COLORS[0]})`, lineWidth: 4, lineJoin: "round" });
  line(rounds.map(({ step, loss }) => [x(step), y(loss)]));
}

export function drawMap(canvas, probabilities, points) {
  const pixels = Uint8ClampedArray.from({ length: 4 * CELLS * CELLS }, (_, i) => {
    const [first, channel] = [(i >> 2) * COLORS.length, i % 4];
    const mix = (sum, color, label) => sum + color[channel] * probabilities[first + label];
    return channel === 3 ? 100 : COLORS.reduce(mix, 0);
  });
  const cells = new OffscreenCanvas(CELLS, CELLS);
  cells.getContext("2d").putImageData(new ImageData(pixels, CELLS), 0, 0);

  const pen = canvas.getContext("2d");
  const place = (coordinate) => ((coordinate / REACH + 1) / 2) * canvas.width;
  pen.reset();
  pen.drawImage(cells, 0, 0, canvas.width, canvas.height);
  for (let point = 0; point < points.length / 2; point++) {
    pen.fillStyle = `rgb(${COLORS[point % COLORS.length]})`;
    pen.beginPath();
    pen.arc(place(points[2 * point]), place(points[2 * point + 1]), 6, 0, 2 * Math.PI);
    pen.fill();
  }
}
