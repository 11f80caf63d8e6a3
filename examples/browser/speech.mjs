// From the model's probabilities to stretches of speech.
export const SAMPLE_RATE = 16000;
export const CHUNK = 512;
export const CHUNK_SECONDS = CHUNK / SAMPLE_RATE;
const STARTS_ABOVE = 0.5;
const ENDS_BELOW = 0.35;
const SHORTEST_PAUSE_SECONDS = 0.25;

export const levelOf = (chunk) => chunk.reduce((most, x) => Math.max(most, Math.abs(x)), 0);

// The start and end of each stretch, in seconds.
export function segmentsOf(points) {
  const found = [];
  let speaking = false;
  points.forEach(({ probability }, number) => {
    speaking = probability >= (speaking ? ENDS_BELOW : STARTS_ABOVE);
    if (!speaking) return;
    const start = number * CHUNK_SECONDS;
    const continues = found.length && start - found.at(-1)[1] < SHORTEST_PAUSE_SECONDS;
    found.push([continues ? found.pop()[0] : start, start + CHUNK_SECONDS]);
  });
  return found;
}
