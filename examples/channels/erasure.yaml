# distrl capacity examples/channels/erasure.yaml
# A binary erasure channel that may not send two ones in a row. The state is the last input, and the
# outputs are 0, 1 and an erasure. Its feedback capacity is 0.405685 bits.
version: 1
law: # [state][input][output]
  - [[1/2, 0, 1/2], [0, 1/2, 1/2]]
  - [[1/2, 0, 1/2], [0, 1/2, 1/2]]
next_state: # [state][input][output]
  - [[0, 0, 0], [1, 1, 1]]
  - [[0, 0, 0], [1, 1, 1]]
allowed: # [state][input]
  - [true, true]
  - [true, false]
