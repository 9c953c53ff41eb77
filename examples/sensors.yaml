# distrl train examples/sensors.yaml
env: CartPole-v1
steps: 50_000
connectors:
  - examples.sensors:Keep: {places: [0, 2]} # the cart's position and the pole's angle, without their speeds
  - examples.sensors:Change
