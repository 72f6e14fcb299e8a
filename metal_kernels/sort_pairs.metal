// Orders the pairs of token and expert by expert, so that pairs that share weights run side by side.
//
// A thread serves one pair, and counts those that go before it. That is quadratic, so it is for a few
// hundred pairs.
//
//   chosen   uint  [pairs]: the experts of token 0, then those of token 1, and so on
//   experts  uint  [pairs]: the same, ascending
//   tokens   uint  [pairs]: the token of each of those
//   places   uint  [pairs]: where each pair of `chosen` went

// ---- kernel body ----

const int pair = int(thread_position_in_grid.x);
const int pair_count = chosen_shape[0];
const uint expert = chosen[pair];

int place = 0;
for (int other = 0; other < pair_count; other++) {
  const uint other_expert = chosen[other];
  if (other_expert < expert || (other_expert == expert && other < pair)) {
    place++;
  }
}
experts[place] = expert;
tokens[place] = uint(pair / top_k);
places[pair] = uint(place);
