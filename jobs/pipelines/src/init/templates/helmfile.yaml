releases:
  - name: @release@
    namespace: @namespace@
    chart: ./chart
    values: [values.yaml]

  # It is empty until the values ask for a rotation or the renewal.
  - name: @rotation_release@
    namespace: @namespace@
    chart: ./chart
    needs: [@needs@]
    values: [values.yaml, part: rotation]
