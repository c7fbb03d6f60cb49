// Node loads this at start-up, through NODE_OPTIONS. It keeps a checkpoint from holding values that are yet to be drawn.
//
// casfs makes OpenSSL reseed after a restore. What is left is Node's caches of OpenSSL's bytes, and Math.random.
// Until the save is over, each of them is thrown away when it is used in a later millisecond than it was filled in.
// A restore takes longer than that, so no value can survive one, and nothing has to be told of it.
'use strict';
const { existsSync } = require('fs');
const saving = () => existsSync('/run/casfs/checkpointing');

if (saving()) {
  const crypto = require('crypto');
  const { now } = Date;
  const { randomFillSync } = crypto;

  const refreshing = (draw, refresh) => {
    let filledAt = 0;
    let over = false;
    return function (...values) {
      if (!over && filledAt !== now()) {
        over = !saving();
        filledAt = now();
        refresh();
      }
      return draw.apply(this, values);
    };
  };

  // Node has no call that empties these caches, so they are used up: 128 UUIDs, and 1024 integers.
  const useUp = (draw, count) => () => {
    for (let drawn = 0; drawn < count; drawn++) draw();
  };
  const { randomInt, randomUUID, randomUUIDv7, webcrypto } = crypto;
  if (randomInt) crypto.randomInt = refreshing(randomInt, useUp(() => randomInt(2), 1024));
  if (randomUUID) crypto.randomUUID = refreshing(randomUUID, useUp(randomUUID, 128));
  if (randomUUIDv7) crypto.randomUUIDv7 = refreshing(randomUUIDv7, useUp(randomUUIDv7, 128));
  if (webcrypto && webcrypto.randomUUID) {
    const prototype = Object.getPrototypeOf(webcrypto);
    prototype.randomUUID = refreshing(prototype.randomUUID, useUp(randomUUID, 128));
  }
  require('module').syncBuiltinESMExports();

  // V8's generator cannot be reseeded, so this one, xorshift128, takes its place unless the user has seeded V8's.
  if (!process.execArgv.some((option) => /^--random[-_]seed/.test(option))) {
    const state = new Uint32Array(4);
    const word = () => {
      const mixed = state[0] ^ (state[0] << 11);
      state[0] = state[1];
      state[1] = state[2];
      state[2] = state[3];
      state[3] ^= (state[3] >>> 19) ^ mixed ^ (mixed >>> 8);
      return state[3];
    };
    const fraction = () => ((word() >>> 5) * 2 ** 26 + (word() >>> 6)) / 2 ** 53;
    Math.random = refreshing(fraction, () => randomFillSync(state));
  }
}
