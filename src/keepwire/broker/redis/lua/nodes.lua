-- Which nodes live. KEYS[1] is the prefix of these keys; ARGV is an operation, the caller, and arguments.
-- `leases` has when each node's lease ends, and `dead` those being reaped. `apps:NAME` lists where a node
-- may have entries. `seats` counts connections by app and by account, as the sum of each `seats:NAME`.
-- `accounts:NAME` has the account to which that node counts each app's. `held` has until when each node that is
-- with its holder may come back, and `departed` when any other last ended.
local nodes, operation, node = KEYS[1], ARGV[1], ARGV[2]
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function held(holder, owner)
  return tonumber(call('HGET', nodes .. 'seats:' .. holder, owner) or 0)
end

-- Returns what the other nodes have.
local function add_connections(holder, owner, change)
  for _, key in ipairs(change ~= 0 and {nodes .. 'seats:' .. holder, nodes .. 'seats'} or {}) do
    if call('HINCRBY', key, owner, change) == 0 then call('HDEL', key, owner) end
  end
  return (call('HGET', nodes .. 'seats', owner) or 0) - held(holder, owner)
end

local function machine(name)
  return string.match(name, '^[^/]*')
end

local function mark_dead(other)
  call('ZREM', nodes .. 'leases', other)
  if call('ZREM', nodes .. 'held', other) == 0 then call('SET', nodes .. 'departed', now, 'PX', 600000) end
  call('ZADD', nodes .. 'dead', now + REAP_MS, other)
  local owners = call('HKEYS', nodes .. 'seats:' .. other)
  for _, owner in ipairs(owners) do add_connections(other, owner, -held(other, owner)) end
  call('DEL', nodes .. 'accounts:' .. other)
  return other
end

if operation == 'enter' then
  -- Returns the era, what identifies this Redis's data, and the caller's earlier names, which it must reap.
  -- Last, whether another server may have served since ARGV[5], when the names after that were held.
  -- A master that is promoted again has the same run id and perhaps less data, so the changes are counted.
  -- This write comes first, since Redis refuses only a script's first when it is full.
  local moved = call('HGET', nodes .. 'era', 'server') ~= ARGV[4]
  call('HSET', nodes .. 'era', 'server', ARGV[4])
  local era = ARGV[4] .. '-' .. call('HINCRBY', nodes .. 'era', 'changes', moved and 1 or 0)
  local earlier, prefix, held_names, ours = {}, string.match(node, '^.*/'), {}, {[machine(node)] = true}
  local served = tonumber(call('GET', nodes .. 'departed') or -1) >= tonumber(ARGV[5])
  for at = 6, #ARGV do held_names[ARGV[at]], ours[machine(ARGV[at])] = true, true end
  for _, other in ipairs(call('ZRANGE', nodes .. 'leases', 0, -1)) do
    if held_names[other] or string.sub(other, 1, #prefix) == prefix then table.insert(earlier, mark_dead(other)) end
    served = served or not ours[machine(other)]
  end
  call('ZADD', nodes .. 'leases', now + ARGV[3], node)
  call('SET', nodes .. 'born', clock[1] .. clock[2], 'NX')
  return {era, call('GET', nodes .. 'born'), earlier, served and 1 or 0}
elseif operation == 'reaped' then
  return call('EXISTS', nodes .. 'apps:' .. ARGV[3]) == 0 and call('ZREM', nodes .. 'dead', ARGV[3])
end

local alive = call('ZSCORE', nodes .. 'leases', node)
if operation == 'attach' then
  -- The caller's entries for this app are already on their way. So if it is dead, it must be reaped again.
  call('SADD', nodes .. 'apps:' .. node, ARGV[3])
  if alive then return 1 end
  mark_dead(node)
end
if not alive then return redis.error_reply('STALE this node was given up for dead') end

if operation == 'renew' then
  -- Returns those that the caller must reap, if it offers to: the newly dead, and the half reaped.
  -- Then the living.
  call('ZADD', nodes .. 'leases', now + ARGV[3], node)
  for _, key in ipairs({nodes .. 'leases', nodes .. 'dead'}) do -- Those from a clock that was ahead.
    for _, other in ipairs(call('ZRANGEBYSCORE', key, now + 2 * ARGV[3], '+inf')) do call('ZADD', key, now + ARGV[3], other) end
  end
  local waiting = call('ZRANGE', nodes .. 'held', 0, -1, 'WITHSCORES')
  for at = 1, #waiting, 2 do call('ZADD', nodes .. 'leases', 'XX', math.min(now + ARGV[3], tonumber(waiting[at + 1])), waiting[at]) end
  local dead = {{}, {}}
  for at, key in ipairs(ARGV[4] == '1' and {'leases', 'dead'} or {}) do
    for _, other in ipairs(call('ZRANGEBYSCORE', nodes .. key, '-inf', now)) do table.insert(dead[at], mark_dead(other)) end
  end
  return {dead[1], dead[2], call('ZRANGE', nodes .. 'leases', 0, -1)}
elseif operation == 'connections' then
  -- An app, its account or '', and the caller's count. Returns what the other nodes have of both.
  local app, account, count, accounts = ARGV[3], ARGV[4], tonumber(ARGV[5]), nodes .. 'accounts:' .. node
  local before, was = held(node, 'app:' .. app), call('HGET', accounts, app)
  if was then add_connections(node, 'account:' .. was, -before) end
  if account ~= '' and count > 0 then call('HSET', accounts, app, account) else call('HDEL', accounts, app) end
  return {add_connections(node, 'app:' .. app, count - before), account ~= '' and add_connections(node, 'account:' .. account, count) or 0}
elseif operation == 'hold' then
  call('ZADD', nodes .. 'held', now + ARGV[3] + SETTLE_MS, node)
  call('PEXPIRE', nodes .. 'held', 600000) -- A node of an earlier release may reap it.
  return now
elseif operation == 'leave' then
  call('ZREM', nodes .. 'held', node)
  return mark_dead(node)
end
