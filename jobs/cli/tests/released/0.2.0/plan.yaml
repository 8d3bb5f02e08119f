name: plan
stages:
  - {name: first, run: [touch, first]}
  - {name: go-ahead, depends: [first], approval: true}
  - {name: second, depends: [go-ahead], run: [touch, second]}
