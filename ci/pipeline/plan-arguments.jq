# Turns the arguments of the rotation's Job into those of the command that previews it, one on each line.
# A rollback or an abort has no plan but where the rotation stands.

# "--flag", "value" becomes "--flag=value".
def joined: reduce .[] as $word ([];
  if (last // "" | test("^-[^=]*$")) and ($word | startswith("-") | not) then .[-1] += "=" + $word else . + [$word] end);

# A pull request must not choose any flag that reads a file, starts a pod or names a server.
def previewed: test("^--(namespace|until|exclude(-.*)?|allow-held-back|max-parallel.*|(workload|job)-timeout|secrets|new-keys|subject|expiry-date|ca-secret|lifetime)(=|$)");

def kind: .[:1] | map(select(IN("root-ca", "leaves", "etcd-ca", "front-proxy-ca", "service-account-key")));

.args[1] as $action | .args[2:] | joined
| if $action == "run" then ["plan"] + kind + map(select(previewed)) else ["status"] + map(select(startswith("--namespace="))) end
| .[]
