# keelwatch's values for this cluster. This file is yours: `keelwatch init` never changes it.
# chart/values.yaml explains every value.
cluster: @cluster@
part: audits # A rotation runs in a second release, which sets this to `rotation`.

image:
  repository: @image_repository@
  tag: @image_tag@ # If it is empty, the chart's version is used.

results:
  url: @results@
  secret: @secret@

# Opens a pull request in the results repo when the findings change.
review:
  enabled: @review@
  forge: {} # {kind: gitea}, unless the results are on github.com or gitlab.com.

waivers: []
