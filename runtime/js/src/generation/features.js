// Tokens that stand for rows of a picture's features. It is the twin of features.py.

/**
 * Under M-RoPE, its `count` tokens lie in a grid that has so many `columns`.
 * @typedef {{features: GPUBuffer, count: number, columns: number, bothWays: boolean, picture: object}} Tile
 */

/** Each row of a picture has one, so a prefix that is compared by `===` has the same pictures. */
export class PictureToken extends Number {
  /** @param {number} token @param {Tile} tile @param {number} row */
  constructor(token, tile, row) {
    super(token);
    this.tile = tile;
    this.row = row;
  }
}

/**
 * As many of `count` as a step may read. A tile that attends both ways is never cut.
 * @param {unknown[]} tokens @param {number} past @param {number} count
 */
export function readable(tokens, past, count) {
  const following = tokens[past + count];
  const cuts = following instanceof PictureToken && following.tile.bothWays;
  return cuts ? Math.max(count - following.row, 0) : count;
}

/**
 * M-RoPE's positions less the tokens' own, with one row more for all that follows the prompt.
 * A picture takes up only as many positions as its longer side has tokens.
 * @param {unknown[]} prompt
 */
export function shiftsOf(prompt) {
  let shift = 0;
  return [...prompt, null].map((token) => {
    if (!(token instanceof PictureToken)) return [shift, shift, shift];
    const [{ row }, { count, columns }] = [token, token.tile];
    const own = [0, Math.floor(row / columns), row % columns].map((at) => shift + at - row);
    if (row === count - 1) shift += Math.max(count / columns, columns) - count;
    return own;
  });
}

/**
 * Which of a step's tokens have features, and the runs of rows to copy for them. It also lets a
 * tile see itself, in `places`.
 * @param {unknown[]} tokens @param {number[]} places
 */
export function pictured(tokens, places) {
  const flags = new Int32Array(places.length / 4);
  /** @type {{tile: Tile, row: number, at: number, count: number}[]} */
  const runs = [];
  for (const [at, token] of tokens.entries()) {
    if (!(token instanceof PictureToken)) continue;
    const [{ tile, row }, last] = [token, runs.at(-1)];
    if (last?.tile === tile && at - row === last.at - last.row) last.count++;
    else runs.push({ tile, row, at, count: 1 });
    flags[at] = 1;
  }
  for (const { at, count } of runs.filter(({ tile }) => tile.bothWays)) {
    const end = places[4 * (at + count - 1) + 2];
    for (let each = at; each < at + count; each++) places[4 * each + 2] = end;
  }
  return { flags, runs };
}
